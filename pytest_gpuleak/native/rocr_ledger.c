/* A tool for ROCr, the runtime beneath HIP and OpenMP offload on AMD. When it starts, it looks
 * through the loaded libraries for HSA_AMD_TOOL_PRIORITY, and hands each its function tables. */
#include "ledger.h"
#include "rocr_abi.h"

/* meters/rocr.py lists these in the same order. Each is also a key space. */
enum { DEVICE_BYTES = 1, PINNED_BYTES, REGISTERED_BYTES, QUEUES, IMPORTS, PHYSICAL, MAPPING };
enum { BLOCK = DEVICE_BYTES, MOST_POOLS = 8 * GL_DEVICES };

/* meters/rocr.py reads these. */
GL_EXPORT enum { NOT_LOADED, WATCHING, UNKNOWN_TABLE, SECOND_RUNTIME } gpuleak_rocr_state;
GL_EXPORT uint32_t gpuleak_rocr_version, gpuleak_rocr_gpus;
GL_EXPORT const uint32_t HSA_AMD_TOOL_PRIORITY = 1000;

typedef int status;
typedef uint64_t handle;

#define AS_FIELD(name, table, slot) gl_function name;
static struct { GL_HSA_CALLED(AS_FIELD) GL_HSA_HOOKED(AS_FIELD) GL_HSA_HOOKED_IF_PRESENT(AS_FIELD) } below;
#define BELOW(name, ...) ((status(*)(__VA_ARGS__))below.name)

/* Filled while the runtime starts, and only read from then on. Any other pool is the host's. */
static struct { handle pool; int32_t gpu; } gpu_pools[MOST_POOLS];
static size_t gpu_pool_count;

static status note_pool(handle pool, void *unused) {
    (void)unused;
    if (gpu_pool_count < MOST_POOLS) {
        gpu_pools[gpu_pool_count].pool = pool;
        gpu_pools[gpu_pool_count++].gpu = (int32_t)gpuleak_rocr_gpus;
    }
    return 0;
}

static status note_agent(handle agent, void *unused) {
    int type = 0;
    if (!BELOW(hsa_agent_get_info, handle, int, int *)(agent, GL_AGENT_INFO_DEVICE, &type) && type == GL_DEVICE_TYPE_GPU) {
        BELOW(hsa_amd_agent_iterate_memory_pools, handle, status (*)(handle, void *), void *)(agent, note_pool, unused);
        gpuleak_rocr_gpus++;
    }
    return 0;
}

static gl_key key(uint32_t space, const void *address) { return (gl_key){space, (uintptr_t)address}; }

static void add_block(gl_key block, handle pool, size_t size) {
    gl_object object = {.key = block, .type = PINNED_BYTES, .amount = (int64_t)size};
    for (size_t i = 0; i < gpu_pool_count; i++)
        if (gpu_pools[i].pool == pool) {
            object.type = DEVICE_BYTES;
            object.device = gpu_pools[i].gpu;
        }
    gl_add(object);
}

/* The runtime counts how often the same thing is locked or attached. */
static void add_or_retain(int32_t type, const void *address, size_t amount) {
    if (!gl_retain(key(type, address)))
        gl_add((gl_object){.key = key(type, address), .type = type, .amount = (int64_t)amount});
}

/* An object leaves the ledger before the runtime can reuse it, and comes back if that refuses. */
#define RELEASES(name, type, space) \
    static status name(type released) { \
        gl_object taken; \
        int known = gl_take((gl_key){space, (uint64_t)(uintptr_t)released}, &taken); \
        status result = BELOW(name, type)(released); \
        if (result && known && !gl_retain(taken.key)) gl_add(taken); \
        return result; \
    }
RELEASES(hsa_memory_free, void *, BLOCK)
RELEASES(hsa_amd_memory_pool_free, void *, BLOCK)
RELEASES(hsa_amd_memory_unlock, void *, REGISTERED_BYTES)
RELEASES(hsa_amd_ipc_memory_detach, void *, IMPORTS)
RELEASES(hsa_queue_destroy, void *, QUEUES)
RELEASES(hsa_amd_vmem_handle_release, handle, PHYSICAL)

/* A region is the older name for a pool, with the same handle. */
static status hsa_memory_allocate(handle region, size_t size, void **out) {
    status result = BELOW(hsa_memory_allocate, handle, size_t, void **)(region, size, out);
    if (!result) add_block(key(BLOCK, *out), region, size);
    return result;
}

static status hsa_amd_memory_pool_allocate(handle pool, size_t size, uint32_t flags, void **out) {
    status result = BELOW(hsa_amd_memory_pool_allocate, handle, size_t, uint32_t, void **)(pool, size, flags, out);
    if (!result) add_block(key(BLOCK, *out), pool, size);
    return result;
}

static status hsa_amd_memory_lock(void *address, size_t size, handle *agents, int count, void **out) {
    status result = BELOW(hsa_amd_memory_lock, void *, size_t, handle *, int, void **)(address, size, agents, count, out);
    if (!result) add_or_retain(REGISTERED_BYTES, address, size);
    return result;
}

static status hsa_amd_memory_lock_to_pool(void *address, size_t size, handle *agents, int count, handle pool,
                                          uint32_t flags, void **out) {
    status result = BELOW(hsa_amd_memory_lock_to_pool, void *, size_t, handle *, int, handle, uint32_t, void **)(
        address, size, agents, count, pool, flags, out);
    if (!result) add_or_retain(REGISTERED_BYTES, address, size);
    return result;
}

static status hsa_amd_ipc_memory_attach(void *shared, size_t size, uint32_t count, handle *agents, void **out) {
    status result = BELOW(hsa_amd_ipc_memory_attach, void *, size_t, uint32_t, handle *, void **)(shared, size, count, agents, out);
    if (!result) add_or_retain(IMPORTS, *out, 1);
    return result;
}

static status hsa_queue_create(handle agent, uint32_t size, uint32_t type, void *callback, void *data,
                               uint32_t private_size, uint32_t group_size, void **out) {
    status result = BELOW(hsa_queue_create, handle, uint32_t, uint32_t, void *, void *, uint32_t, uint32_t, void **)(
        agent, size, type, callback, data, private_size, group_size, out);
    if (!result) add_or_retain(QUEUES, *out, 1);
    return result;
}

static status hsa_amd_vmem_handle_create(handle pool, size_t size, int type, uint64_t flags, handle *out) {
    status result = BELOW(hsa_amd_vmem_handle_create, handle, size_t, int, uint64_t, handle *)(pool, size, type, flags, out);
    if (!result) add_block((gl_key){PHYSICAL, *out}, pool, size);
    return result;
}

static status hsa_amd_vmem_retain_alloc_handle(handle *out, void *address) {
    status result = BELOW(hsa_amd_vmem_retain_alloc_handle, handle *, void *)(out, address);
    if (!result) gl_retain((gl_key){PHYSICAL, *out});
    return result;
}

/* Physical memory lives until it is both released and unmapped. */
static status hsa_amd_vmem_map(void *address, size_t size, size_t offset, handle physical, uint64_t flags) {
    status result = BELOW(hsa_amd_vmem_map, void *, size_t, size_t, handle, uint64_t)(address, size, offset, physical, flags);
    if (!result) gl_add((gl_object){.key = key(MAPPING, address), .parent = {PHYSICAL, physical}, .amount = (int64_t)size});
    return result;
}

static status hsa_amd_vmem_unmap(void *address, size_t size) {
    gl_release_range(MAPPING, (uintptr_t)address, size);
    return BELOW(hsa_amd_vmem_unmap, void *, size_t)(address, size);
}

static int has_slot(const gl_hsa_table *table, size_t slot) {
    return table && table->version.major >= 1 && table->version.major <= GL_NEWEST_TABLE &&
           table->version.size >= offsetof(gl_hsa_table, slots) + (slot + 1) * sizeof(gl_function) && table->slots[slot];
}

static int is_known(const gl_hsa_tables *tables) {
#define AND_HAS(name, table, slot) &&has_slot(tables->table, slot)
    return tables->version.major >= 1 && tables->version.major <= GL_NEWEST_TABLE_OF_TABLES
           GL_HSA_CALLED(AND_HAS) GL_HSA_HOOKED(AND_HAS);
}

/* Returning false makes the runtime go on without this tool. */
GL_EXPORT _Bool OnLoad(gl_hsa_tables *tables, uint64_t version, uint64_t failed_count, const char *const *failed) {
    static const gl_hsa_tables *watched;
    (void)version, (void)failed_count, (void)failed;
    /* Each copy of the runtime calls this. The hooks could pass calls on to only one of them. */
    if (watched && watched != tables) {
        gpuleak_rocr_state = SECOND_RUNTIME;
        return 0;
    }
    gpuleak_rocr_version = tables->version.major;
    if (!is_known(tables)) {
        gpuleak_rocr_state = UNKNOWN_TABLE;
        return 0;
    }
#define SAVE(name, table, slot) below.name = tables->table->slots[slot];
#define HOOK(name, table, slot) \
    if (has_slot(tables->table, slot) && tables->table->slots[slot] != (gl_function)name) { \
        SAVE(name, table, slot) \
        tables->table->slots[slot] = (gl_function)name; \
    }
    GL_HSA_CALLED(SAVE)
    gpu_pool_count = gpuleak_rocr_gpus = 0;
    BELOW(hsa_iterate_agents, status (*)(handle, void *), void *)(note_agent, NULL);
    GL_HSA_HOOKED(HOOK)
    if (tables->amd->version.major > 1) {
        GL_HSA_HOOKED_IF_PRESENT(HOOK)
    }
    watched = tables;
    if (gpuleak_rocr_state != SECOND_RUNTIME) gpuleak_rocr_state = WATCHING;
    return 1;
}

/* The runtime shuts down. What was not freed stays in the ledger: the runtime does not free it. */
GL_EXPORT void OnUnload(void) {}
