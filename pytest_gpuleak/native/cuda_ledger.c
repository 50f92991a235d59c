/* Turns CUPTI's driver-API callbacks into ledger entries. */
#include "cuda_ledger.h"

#include "cuda_abi.h"
#include "cuda_graphs.h"

enum action {
    NOTHING, CREATE, CREATE_LINK, CREATE_MULTICAST, IMPORT, DESTROY, RETAIN,
    ALLOC, ALLOC_PITCH, ALLOC_ASYNC, ALLOC_POOL, FREE_ASYNC, REGISTER,
    ARRAY_2D, ARRAY_3D, ARRAY_MIPMAP, ALLOC_PHYSICAL, MAP, UNMAP,
    BORROW_GRAPH, END_CAPTURE, INSTANTIATE, LAUNCH, ADD_NODE, ADD_NODE_V2, ADD_ALLOC_NODE, ADD_FREE_NODE
};

/* Memory with an address comes first, and from STREAM on there are only handles. */
enum space {
    MEMORY = 1, PINNED, REGISTERED, ARRAY, MIPMAP, PHYSICAL, MAPPING, FREED,
    STREAM, EVENT, MODULE, LIBRARY, GRAPH, GRAPH_EXEC, CAPTURE, CONTEXT,
    TEXTURE, SURFACE, POOL, ADDRESS_RANGE, LINK_STATE, GREEN_CONTEXT, IPC_MEMORY, EXTERNAL
};

static const struct { int32_t type; int dies_with_context; int32_t stand_in; } SPACES[] = {
    [MEMORY] = {GL_DEVICE_BYTES, 1, 0}, [PINNED] = {GL_PINNED_BYTES, 1, 0},
    [REGISTERED] = {GL_PINNED_BYTES, 1, 0}, [ARRAY] = {GL_DEVICE_BYTES, 1, GL_ARRAY_STAND_INS},
    [MIPMAP] = {GL_DEVICE_BYTES, 1, GL_ARRAY_STAND_INS}, [PHYSICAL] = {GL_DEVICE_BYTES, 0, GL_PHYSICAL_STAND_INS},
    [MAPPING] = {GL_UNCOUNTED, 0, 0}, [STREAM] = {GL_STREAMS, 1, 0},
    [EVENT] = {GL_EVENTS, 1, 0}, [MODULE] = {GL_MODULES, 1, 0},
    [LIBRARY] = {GL_MODULES, 0, 0}, [GRAPH] = {GL_GRAPHS, 0, 0},
    [GRAPH_EXEC] = {GL_GRAPHS, 1, 0}, [CAPTURE] = {GL_UNCOUNTED, 1, 0},
    [CONTEXT] = {GL_CONTEXTS, 1, 0}, [TEXTURE] = {GL_TEXTURES, 1, 0},
    [SURFACE] = {GL_SURFACES, 1, 0}, [POOL] = {GL_POOLS, 0, 0},
    [ADDRESS_RANGE] = {GL_ADDRESS_RANGES, 0, 0}, [LINK_STATE] = {GL_LINK_STATES, 0, 0},
    [GREEN_CONTEXT] = {GL_GREEN_CONTEXTS, 0, 0}, [IPC_MEMORY] = {GL_IMPORTS, 1, 0},
    [EXTERNAL] = {GL_IMPORTS, 1, 0},
};

#define AS_ROW(name, id, action, space) [id] = {action, space, #name},
#define AS_ID(name, id, action, space) id,
static const struct { enum action action; enum space space; const char *name; } CALLS[] = {
    GL_DRIVER_CALLS(AS_ROW)};
static const uint32_t CALL_IDS[] = {GL_DRIVER_CALLS(AS_ID) 0};

static gl_driver driver;
uint64_t gpuleak_cuda_pings;

/* What this thread's call in progress took out of the ledger. */
static __thread struct { enum { UNTOUCHED, TAKEN, OLDER } state; gl_object object; } pending;

void gpuleak_cuda_begin(const gl_driver *functions) {
    driver = *functions;
    gl_graphs_clear();
    gpuleak_clear();
}

const uint32_t *gpuleak_cuda_calls(void) { return CALL_IDS; }

static int32_t device_of(const gl_callback_data *call) {
    static __thread struct { void *context; uint32_t uid; int device; } last;
    if (!call->context) return 0;
    if (last.context != call->context || last.uid != call->context_uid) {
        if (driver.context_device(&last.device)) return last.device = 0;
        last.context = call->context;
        last.uid = call->context_uid;
    }
    return last.device;
}

static gl_object describe(const gl_callback_data *call, enum space space, uint64_t handle, int64_t amount) {
    int32_t type = SPACES[space].type;
    return (gl_object){
        .key = {space, handle},
        .owner = SPACES[space].dies_with_context ? (uintptr_t)call->context : 0,
        .type = type,
        .device = type == GL_PINNED_BYTES ? 0 : device_of(call), /* host memory is on no device */
        .amount = amount,
    };
}

/* An allocation that follows the release of an older one of unknown size is taken to replace it. */
static void add_object(gl_object object) {
    int32_t stand_in = SPACES[object.key.space].stand_in;
    if (stand_in && gl_total(stand_in, 0) < 0) {
        object.type = stand_in;
        object.device = 0;
        object.amount = 1;
    }
    if (object.key.value) gl_add(object);
}

static void add(const gl_callback_data *call, enum space space, uint64_t handle, int64_t amount) {
    add_object(describe(call, space, handle, amount));
}

/* A handle of another type than its space usually holds. Importing it again only retains it. */
static void add_as(const gl_callback_data *call, enum space space, int32_t type) {
    gl_object object = describe(call, space, *((const gl_create_params *)call->params)->out, 1);
    object.type = type;
    if (!gl_retain(object.key)) gl_add(object);
}

static gl_object located(gl_key key, const gl_allocation_prop *where, size_t size) {
    int is_part = where->location_type == GL_LOCATION_PART_OF_DEVICE; /* its first byte is the device */
    int on_device = is_part || where->location_type == GL_LOCATION_DEVICE;
    int device = is_part ? *(const unsigned char *)&where->location_id : where->location_id;
    return (gl_object){.key = key, .type = on_device ? GL_DEVICE_BYTES : GL_PINNED_BYTES,
                       .device = on_device ? device : 0, .amount = (int64_t)size};
}

/* A pool may be the host's or another device's, and only the driver knows the older pools. */
static void ask_where(gl_object *object) {
    int memory_type = 0, device = -1;
    const int attributes[] = {GL_POINTER_MEMORY_TYPE, GL_POINTER_DEVICE};
    if (driver.pointer_attributes(2, attributes, (void *[]){&memory_type, &device}, object->key.value)) return;
    if (memory_type == GL_MEMORY_TYPE_HOST) {
        object->type = GL_PINNED_BYTES;
        object->device = 0;
    } else if (device >= 0) {
        object->device = device;
    }
}

/* The graph that a stream is being captured into, or 0. */
static uint64_t capturing(uint32_t id, uint64_t stream) {
    uint64_t graph = 0, capture;
    int status = 0;
    if (!stream) {
        const char *end = CALLS[id].name;
        while (end[1]) end++;
        if (*end != 'z') return 0; /* not a _ptsz call: the legacy stream, which is never captured */
        stream = GL_STREAM_PER_THREAD;
    }
    return !driver.capture_info(stream, &status, &capture, &graph, NULL, NULL) && status ? graph : 0;
}

static void add_async(const gl_callback_data *call, uint32_t id, uint64_t address, size_t size, uint64_t stream) {
    gl_object object = describe(call, MEMORY, address, (int64_t)size);
    uint64_t graph = capturing(id, stream);
    object.owner = 0; /* it belongs to a pool, which outlives contexts */
    if (!address) return;
    if (!graph && CALLS[id].action == ALLOC_POOL) ask_where(&object);
    if (graph) gl_graph_allocates(graph, object);
    else gl_add(object);
}

static void add_alloc_node(uint64_t graph, const gl_alloc_node *node) {
    gl_graph_allocates(graph, located((gl_key){MEMORY, node->address}, &node->pool, node->size));
}

static void add_node(const gl_callback_data *call, uint64_t graph, const gl_node *node) {
    if (node->type == GL_NODE_ALLOC) add_alloc_node(graph, &node->alloc);
    if (node->type == GL_NODE_FREE) gl_graph_frees(graph, (gl_key){MEMORY, node->freed});
    if (node->type == GL_NODE_GRAPH && node->child.ownership == GL_CHILD_MOVED) { /* it dies with its parent */
        gl_graph_copy(node->child.graph, graph);
        gl_graph_forget(node->child.graph);
        if (!gl_release((gl_key){GRAPH, node->child.graph})) gl_adjust(GL_GRAPHS, device_of(call), -1);
    }
}

static size_t at_least_one(size_t extent) { return extent ? extent : 1; }

/* The elements' size. Padding is the driver's secret; packed formats count a byte per channel. */
static int64_t array_bytes(gl_array_3d shape, unsigned levels) {
    size_t bits = 8, elements = 0;
    if (shape.flags & (GL_ARRAY_SPARSE | GL_ARRAY_DEFERRED)) return 0; /* backed by cuMemCreate */
#define AS_BITS(name, value, width) if (shape.format == value) bits = width;
    GL_ARRAY_FORMATS(AS_BITS)
    for (unsigned level = 0; level < at_least_one(levels) && level < 64; level++) {
        size_t width = shape.width >> level, height = shape.height >> level;
        int layers = shape.flags & (GL_ARRAY_LAYERED | GL_ARRAY_CUBEMAP);
        size_t depth = layers ? shape.depth : shape.depth >> level;
        elements += at_least_one(width) * at_least_one(height) * at_least_one(depth);
        if (width <= 1 && height <= 1 && (layers || depth <= 1)) break;
    }
    return (int64_t)(elements * shape.channels * bits / 8);
}

/* Objects leave the ledger before the driver frees them: afterwards, another thread may
 * already have been given the same handle.
 *
 * One that is older than the subscription is subtracted too, or a ring of buffers would read as
 * growth. The driver tells the size of memory with an address. For other memory it does not, so
 * the next allocation of that kind stands in for it and is not counted. */
static void before_destroy(const gl_callback_data *call, enum space space, uint64_t handle) {
    uint64_t base;
    size_t size = 1;
    if (!handle) {
        __atomic_add_fetch(&gpuleak_cuda_pings, 1, __ATOMIC_RELAXED);
    } else if (gl_take((gl_key){space, handle}, &pending.object)) {
        pending.state = TAKEN;
    } else if (SPACES[space].stand_in) {
        pending.object = (gl_object){.type = SPACES[space].stand_in, .amount = 1};
        pending.state = OLDER;
    } else if (space == MEMORY && gl_has((gl_key){FREED, handle})) {
        /* Freed twice with no allocation in between: an older graph allocates it at each launch. */
    } else if (space >= STREAM || !driver.address_range(&base, &size, handle)) {
        pending.object = describe(call, space, handle, (int64_t)size);
        pending.state = OLDER;
        if (space == MEMORY) ask_where(&pending.object);
    }
}

static void after_destroy(int failed) {
    gl_object object = pending.object;
    if (pending.state == TAKEN && failed && !gl_retain(object.key)) gl_add(object);
    if (pending.state == OLDER && !failed) {
        gl_adjust(object.type, object.device, -object.amount);
        if (object.key.space == MEMORY) gl_add((gl_object){.key = {FREED, object.key.value}});
    }
    pending.state = UNTOUCHED;
}

static void on_enter(uint32_t id, const gl_callback_data *call) {
    enum space space = CALLS[id].space;
    if (CALLS[id].action == DESTROY) {
        uint64_t handle = ((const gl_destroy_params *)call->params)->handle;
        pending.state = UNTOUCHED;
        before_destroy(call, space, handle);
        if (space == GRAPH || space == GRAPH_EXEC) gl_graph_forget(handle);
    } else if (CALLS[id].action == FREE_ASYNC) {
        const gl_free_async_params *p = call->params;
        uint64_t graph = capturing(id, p->stream);
        pending.state = UNTOUCHED;
        if (graph) gl_graph_frees(graph, (gl_key){space, p->handle});
        else before_destroy(call, space, p->handle);
    } else if (CALLS[id].action == UNMAP) {
        const gl_range_params *p = call->params;
        if (!gl_release_range(MAPPING, p->address, p->size)) gl_adjust(GL_PHYSICAL_STAND_INS, 0, -1);
    }
}

static void on_success(uint32_t id, const gl_callback_data *call) {
    enum space space = CALLS[id].space;
    switch (CALLS[id].action) {
    case CREATE:
        add(call, space, *((const gl_create_params *)call->params)->out, 1);
        break;
    case CREATE_LINK:
        add(call, space, *((const gl_link_params *)call->params)->out, 1);
        break;
    case CREATE_MULTICAST:
        add_as(call, space, GL_MULTICASTS);
        break;
    case IMPORT:
        add_as(call, space, GL_IMPORTS);
        break;
    case RETAIN:
        gl_retain((gl_key){space, *((const gl_create_params *)call->params)->out});
        break;
    case ALLOC: {
        const gl_alloc_params *p = call->params;
        add(call, space, *p->out, (int64_t)p->size);
        break;
    }
    case ALLOC_PITCH: {
        const gl_pitch_params *p = call->params;
        add(call, space, *p->out, (int64_t)(*p->pitch * p->height));
        break;
    }
    case ALLOC_ASYNC: {
        const gl_async_params *p = call->params;
        add_async(call, id, *p->out, p->size, p->stream);
        break;
    }
    case ALLOC_POOL: {
        const gl_pool_params *p = call->params;
        add_async(call, id, *p->out, p->size, p->stream);
        break;
    }
    case REGISTER: {
        const gl_range_params *p = call->params;
        add(call, space, p->address, (int64_t)p->size);
        break;
    }
    case ARRAY_2D: {
        const gl_array_params *p = call->params;
        const gl_array_2d *d = p->descriptor;
        add(call, space, *p->out, array_bytes((gl_array_3d){d->width, d->height, 0, d->format, d->channels, 0}, 1));
        break;
    }
    case ARRAY_3D: {
        const gl_array_params *p = call->params;
        add(call, space, *p->out, array_bytes(*(const gl_array_3d *)p->descriptor, 1));
        break;
    }
    case ARRAY_MIPMAP: {
        const gl_mipmap_params *p = call->params;
        add(call, space, *p->out, array_bytes(*p->descriptor, p->levels));
        break;
    }
    case ALLOC_PHYSICAL: {
        const gl_physical_params *p = call->params;
        add_object(located((gl_key){space, *p->out}, p->prop, p->size));
        break;
    }
    case MAP: { /* physical memory lives until it is both released and unmapped */
        const gl_map_params *p = call->params;
        gl_add((gl_object){.key = {space, p->address}, .parent = {PHYSICAL, p->handle}, .amount = (int64_t)p->size});
        break;
    }
    case BORROW_GRAPH: /* this capture will end in a graph that exists already */
        gl_add(describe(call, space, ((const gl_destroy_params *)call->params)->handle, 1));
        break;
    case END_CAPTURE: {
        const gl_end_capture_params *p = call->params;
        if (!gl_release((gl_key){CAPTURE, p->stream}) && p->graph) add(call, space, *p->graph, 1);
        break;
    }
    case INSTANTIATE: {
        const gl_instantiate_params *p = call->params;
        add(call, space, *p->out, 1);
        gl_graph_copy(p->graph, *p->out);
        break;
    }
    case LAUNCH:
        gl_graph_launch(((const gl_destroy_params *)call->params)->handle);
        break;
    case ADD_NODE: {
        const gl_node_params *p = call->params;
        add_node(call, p->graph, p->node);
        break;
    }
    case ADD_NODE_V2: {
        const gl_node_v2_params *p = call->params;
        add_node(call, p->graph, p->node);
        break;
    }
    case ADD_ALLOC_NODE: {
        const gl_alloc_node_params *p = call->params;
        add_alloc_node(p->graph, p->node);
        break;
    }
    case ADD_FREE_NODE: {
        const gl_free_node_params *p = call->params;
        gl_graph_frees(p->graph, (gl_key){MEMORY, p->address});
        break;
    }
    default:
        break;
    }
}

static void on_resource(uint32_t id, const gl_resource_data *resource) {
    uint64_t context = (uintptr_t)resource->context;
    if (id == GL_CONTEXT_CREATED) {
        gl_add((gl_object){.key = {CONTEXT, context}, .type = GL_CONTEXTS, .amount = 1});
        gl_adjust(GL_CONTEXTS_EVER, 0, 1);
    } else if (id == GL_CONTEXT_DESTROYING) {
        if (!gl_release((gl_key){CONTEXT, context})) gl_adjust(GL_CONTEXTS, 0, -1);
        gl_drop_owner(context);
    }
}

void gpuleak_cuda_callback(void *unused, int domain, uint32_t id, const void *data) {
    const gl_callback_data *call = data;
    (void)unused;
    if (domain == GL_DOMAIN_RESOURCE) on_resource(id, data);
    if (domain != GL_DOMAIN_DRIVER || id >= sizeof CALLS / sizeof *CALLS) return;
    if (call->site == GL_API_ENTER)
        on_enter(id, call);
    else if (CALLS[id].action == DESTROY || CALLS[id].action == FREE_ASYNC)
        after_destroy(*call->result);
    else if (!*call->result)
        on_success(id, call);
}
