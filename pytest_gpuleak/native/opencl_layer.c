/* An OpenCL loader layer that keeps a ledger of live objects.
 * An object lives while the application holds a reference or a child object needs it. */
#include "opencl_layer.h"

#include <stdlib.h>
#include <string.h>

function gl_below[GL_CL_SLOTS];
static int claimed, started;

void gl_add_handle(int32_t type, pointer handle, uint32_t parent_space, pointer parent) {
    if (handle)
        gl_add((gl_object){.key = key(type, handle), .parent = key(parent_space, parent), .type = type, .amount = 1});
}

void gl_add_block(pointer address, size_t size) {
    if (address) gl_add((gl_object){.key = key(ADDRESS, address), .type = MEMORY, .amount = (int64_t)size});
}

static void add_queue(pointer queue, pointer context) {
    gl_add_handle(QUEUE, queue, CONTEXT, context);
    gl_add_queue(queue);
}

/* Sub-buffers and images over a buffer own no storage: they are counted as views. */
static void add_memory(pointer memory, pointer context, int is_image) {
    gl_object object = {.key = key(MEMORY, memory), .parent = key(CONTEXT, context), .type = MEMORY};
    pointer backing = NULL;
    size_t size = 0;
    if (!memory) return;
    if (!INFO(clGetMemObjectInfo, memory, GL_CL_MEM_ASSOCIATED, &backing)) backing = NULL;
    if (!backing && is_image && !INFO(clGetImageInfo, memory, GL_CL_IMAGE_BUFFER, &backing)) backing = NULL;
    if (backing) {
        object.parent = key(MEMORY, backing);
        object.type = VIEW;
        object.amount = 1;
    } else if (INFO(clGetMemObjectInfo, memory, GL_CL_MEM_SIZE, &size)) {
        object.amount = (int64_t)size;
    }
    gl_add(object);
}

/* ---- Creating and releasing ---- */

/* `record` is a statement about `made`, and about `parent`, the call's first argument. */
#define CREATES(name, record, ...) \
    static pointer name(pointer parent, PARAMETERS(__VA_ARGS__)) { \
        pointer made = BELOW(name, pointer, (pointer, __VA_ARGS__))(parent, ARGUMENTS(__VA_ARGS__)); \
        record; \
        return made; \
    }
#define IN_CONTEXT(type) gl_add_handle(type, made, CONTEXT, parent)

CREATES(clCreateContext, gl_add_handle(CONTEXT, made, 0, NULL), uint32_t, pointer, pointer, pointer, pointer)
CREATES(clCreateContextFromType, gl_add_handle(CONTEXT, made, 0, NULL), uint64_t, pointer, pointer, pointer)
CREATES(clCreateCommandQueue, add_queue(made, parent), pointer, uint64_t, pointer)
CREATES(clCreateCommandQueueWithProperties, add_queue(made, parent), pointer, pointer, pointer)
CREATES(clCreateBuffer, add_memory(made, parent, 0), uint64_t, size_t, pointer, pointer)
CREATES(clCreateBufferWithProperties, add_memory(made, parent, 0), pointer, uint64_t, size_t, pointer, pointer)
CREATES(clCreateSubBuffer, add_memory(made, NULL, 0), uint64_t, uint32_t, pointer, pointer)
CREATES(clCreateImage, add_memory(made, parent, 1), uint64_t, pointer, pointer, pointer, pointer)
CREATES(clCreateImageWithProperties, add_memory(made, parent, 1), pointer, uint64_t, pointer, pointer, pointer, pointer)
CREATES(clCreateImage2D, add_memory(made, parent, 0), uint64_t, pointer, size_t, size_t, size_t, pointer, pointer)
CREATES(clCreateImage3D, add_memory(made, parent, 0), uint64_t, pointer, size_t, size_t, size_t, size_t, size_t, pointer, pointer)
CREATES(clCreatePipe, add_memory(made, parent, 0), uint64_t, uint32_t, uint32_t, pointer, pointer)
CREATES(clCreateSampler, IN_CONTEXT(SAMPLER), uint32_t, uint32_t, uint32_t, pointer)
CREATES(clCreateSamplerWithProperties, IN_CONTEXT(SAMPLER), pointer, pointer)
CREATES(clCreateProgramWithSource, IN_CONTEXT(PROGRAM), uint32_t, pointer, pointer, pointer)
CREATES(clCreateProgramWithBinary, IN_CONTEXT(PROGRAM), uint32_t, pointer, pointer, pointer, pointer, pointer)
CREATES(clCreateProgramWithBuiltInKernels, IN_CONTEXT(PROGRAM), uint32_t, pointer, pointer, pointer)
CREATES(clCreateProgramWithIL, IN_CONTEXT(PROGRAM), pointer, size_t, pointer)
CREATES(clLinkProgram, IN_CONTEXT(PROGRAM), uint32_t, pointer, pointer, uint32_t, pointer, pointer, pointer, pointer)
CREATES(clCreateKernel, gl_add_handle(KERNEL, made, PROGRAM, parent), pointer, pointer)
CREATES(clCloneKernel, gl_add_handle(KERNEL, made, 0, NULL), pointer)

static status clCreateKernelsInProgram(pointer program, uint32_t capacity, pointer *kernels, uint32_t *count_out) {
    uint32_t count = 0;
    status result = BELOW(clCreateKernelsInProgram, status, (pointer, uint32_t, pointer *, uint32_t *))(program, capacity, kernels, &count);
    if (result) return result;
    if (count_out) *count_out = count;
    for (uint32_t i = 0; kernels && i < count && i < capacity; i++) gl_add_handle(KERNEL, kernels[i], PROGRAM, program);
    return result;
}

static status clCreateSubDevices(pointer device, pointer properties, uint32_t capacity, pointer *parts, uint32_t *count_out) {
    uint32_t count = 0;
    status result = BELOW(clCreateSubDevices, status, (pointer, pointer, uint32_t, pointer *, uint32_t *))(
        device, properties, capacity, parts, &count);
    if (result) return result;
    if (count_out) *count_out = count;
    for (uint32_t i = 0; parts && i < count && i < capacity; i++) gl_add_handle(SUB_DEVICE, parts[i], SUB_DEVICE, device);
    return result;
}

static pointer clCreateUserEvent(pointer context, pointer error) {
    pointer event = BELOW(clCreateUserEvent, pointer, (pointer, pointer))(context, error);
    gl_add_handle(EVENT, event, CONTEXT, context);
    if (event) gl_count_unset_events(1);
    return event;
}

static status clSetUserEventStatus(pointer event, status state) {
    status result = BELOW(clSetUserEventStatus, status, (pointer, status))(event, state);
    if (!result) gl_count_unset_events(-1);
    return result;
}

static pointer clSVMAlloc(pointer context, uint64_t flags, size_t size, uint32_t alignment) {
    pointer made = BELOW(clSVMAlloc, pointer, (pointer, uint64_t, size_t, uint32_t))(context, flags, size, alignment);
    gl_add_block(made, size);
    return made;
}

static void clSVMFree(pointer context, pointer address) {
    gl_release(key(ADDRESS, address));
    BELOW(clSVMFree, void, (pointer, pointer))(context, address);
}

/* Returns 0 if the driver must not hear of the release yet. The ledger lets go first: once the
 * driver has, another thread may be given the same handle. */
static int release(uint32_t space, pointer handle) {
    gl_release(key(space, handle));
    if (space == MEMORY && gl_total(MAPPING, 0) && !gl_has(key(space, handle))) gl_drop_owner((uintptr_t)handle);
    if (space == QUEUE && !gl_update_queue(handle, -1, 0)) return 0;
    if (space == CONTEXT || space == QUEUE) gl_drop_finished_markers();
    return 1;
}

#define COUNTS_REFERENCES(noun, space) \
    static status clRetain##noun(pointer handle) { \
        status result = BELOW(clRetain##noun, status, (pointer))(handle); \
        if (!result) gl_retain(key(space, handle)); \
        if (!result && space == QUEUE) gl_update_queue(handle, 1, 0); \
        return result; \
    } \
    static status clRelease##noun(pointer handle) { \
        return release(space, handle) ? BELOW(clRelease##noun, status, (pointer))(handle) : 0; \
    }

COUNTS_REFERENCES(Context, CONTEXT)
COUNTS_REFERENCES(CommandQueue, QUEUE)
COUNTS_REFERENCES(MemObject, MEMORY)
COUNTS_REFERENCES(Sampler, SAMPLER)
COUNTS_REFERENCES(Program, PROGRAM)
COUNTS_REFERENCES(Kernel, KERNEL)
COUNTS_REFERENCES(Event, EVENT)
COUNTS_REFERENCES(Device, SUB_DEVICE)

static function clGetExtensionFunctionAddress(const char *name) {
    return gl_wrap_extension(name, BELOW(clGetExtensionFunctionAddress, function, (const char *))(name));
}

static function clGetExtensionFunctionAddressForPlatform(pointer platform, const char *name) {
    return gl_wrap_extension(
        name, BELOW(clGetExtensionFunctionAddressForPlatform, function, (pointer, const char *))(platform, name));
}

/* ---- Commands ---- */

status gl_enqueued(status result, pointer queue, uint32_t waits, pointer wait_list, pointer *event) {
    if (result) return result;
    gl_note_gates(queue, waits, wait_list);
    gl_update_queue(queue, 0, 1);
    if (event) gl_add_handle(EVENT, *event, QUEUE, queue);
    return result;
}

/* Commands start with a queue, and end in a wait list and an event. The types are those between. */
#define ENQUEUES(name, ...) \
    static status name(pointer queue, PARAMETERS(__VA_ARGS__), uint32_t waits, pointer wait_list, pointer *event) { \
        status result = BELOW(name, status, (pointer, __VA_ARGS__, uint32_t, pointer, pointer *))( \
            queue, ARGUMENTS(__VA_ARGS__), waits, wait_list, event); \
        return gl_enqueued(result, queue, waits, wait_list, event); \
    }
#define ONLY_WAITS(name) \
    static status name(pointer queue, uint32_t waits, pointer wait_list, pointer *event) { \
        status result = BELOW(name, status, (pointer, uint32_t, pointer, pointer *))(queue, waits, wait_list, event); \
        return gl_enqueued(result, queue, waits, wait_list, event); \
    }
#define MAPS(name, ...) \
    static pointer name(pointer queue, pointer memory, PARAMETERS(__VA_ARGS__), uint32_t waits, pointer wait_list, \
                        pointer *event, status *error) { \
        status result = 0; \
        pointer mapped = BELOW(name, pointer, (pointer, pointer, __VA_ARGS__, uint32_t, pointer, pointer *, status *))( \
            queue, memory, ARGUMENTS(__VA_ARGS__), waits, wait_list, event, &result); \
        if (error) *error = result; \
        if (!gl_enqueued(result, queue, waits, wait_list, event)) add_mapping(memory, mapped); \
        return mapped; \
    }

/* Mapping a buffer again may give the same address, and needs another unmapping all the same.
 * So a buffer's mappings are numbered from 0, and the latest is the one that gets unmapped. */
static gl_key mapping_key(pointer memory, uint32_t number) { return key(ADDRESS + 1 + number, memory); }

static uint32_t count_mappings(pointer memory) {
    uint32_t count = 0, step = 1;
    while (gl_has(mapping_key(memory, step - 1))) step *= 2;
    for (; step; step /= 2)
        if (gl_has(mapping_key(memory, count + step - 1))) count += step;
    return count;
}

static void add_mapping(pointer memory, pointer mapped) {
    if (mapped)
        gl_add((gl_object){.key = mapping_key(memory, count_mappings(memory)), .owner = (uintptr_t)memory,
                           .type = MAPPING, .amount = 1});
}

static status clEnqueueUnmapMemObject(pointer queue, pointer memory, pointer mapped, uint32_t waits, pointer wait_list,
                                      pointer *event) {
    status result = BELOW(clEnqueueUnmapMemObject, status, (pointer, pointer, pointer, uint32_t, pointer, pointer *))(
        queue, memory, mapped, waits, wait_list, event);
    uint32_t count = result ? 0 : count_mappings(memory);
    if (count) gl_release(mapping_key(memory, count - 1));
    return gl_enqueued(result, queue, waits, wait_list, event);
}

ENQUEUES(clEnqueueReadBuffer, pointer, uint32_t, size_t, size_t, pointer)
ENQUEUES(clEnqueueWriteBuffer, pointer, uint32_t, size_t, size_t, pointer)
ENQUEUES(clEnqueueCopyBuffer, pointer, pointer, size_t, size_t, size_t)
ENQUEUES(clEnqueueReadBufferRect, pointer, uint32_t, pointer, pointer, pointer, size_t, size_t, size_t, size_t, pointer)
ENQUEUES(clEnqueueWriteBufferRect, pointer, uint32_t, pointer, pointer, pointer, size_t, size_t, size_t, size_t, pointer)
ENQUEUES(clEnqueueCopyBufferRect, pointer, pointer, pointer, pointer, pointer, size_t, size_t, size_t, size_t)
ENQUEUES(clEnqueueFillBuffer, pointer, pointer, size_t, size_t, size_t)
ENQUEUES(clEnqueueReadImage, pointer, uint32_t, pointer, pointer, size_t, size_t, pointer)
ENQUEUES(clEnqueueWriteImage, pointer, uint32_t, pointer, pointer, size_t, size_t, pointer)
ENQUEUES(clEnqueueCopyImage, pointer, pointer, pointer, pointer, pointer)
ENQUEUES(clEnqueueCopyImageToBuffer, pointer, pointer, pointer, pointer, size_t)
ENQUEUES(clEnqueueCopyBufferToImage, pointer, pointer, size_t, pointer, pointer)
ENQUEUES(clEnqueueFillImage, pointer, pointer, pointer, pointer)
ENQUEUES(clEnqueueMigrateMemObjects, uint32_t, pointer, uint64_t)
ENQUEUES(clEnqueueNDRangeKernel, pointer, uint32_t, pointer, pointer, pointer)
ENQUEUES(clEnqueueTask, pointer)
ENQUEUES(clEnqueueNativeKernel, pointer, pointer, size_t, uint32_t, pointer, pointer)
ENQUEUES(clEnqueueAcquireGLObjects, uint32_t, pointer)
ENQUEUES(clEnqueueReleaseGLObjects, uint32_t, pointer)
ENQUEUES(clEnqueueSVMMemcpy, uint32_t, pointer, pointer, size_t)
ENQUEUES(clEnqueueSVMMemFill, pointer, pointer, size_t, size_t)
ENQUEUES(clEnqueueSVMMap, uint32_t, uint64_t, pointer, size_t)
ENQUEUES(clEnqueueSVMUnmap, pointer)
ENQUEUES(clEnqueueSVMMigrateMem, uint32_t, pointer, pointer, uint64_t)
MAPS(clEnqueueMapBuffer, uint32_t, uint64_t, size_t, size_t)
MAPS(clEnqueueMapImage, uint32_t, uint64_t, pointer, pointer, pointer, pointer)
ONLY_WAITS(clEnqueueMarkerWithWaitList)
ONLY_WAITS(clEnqueueBarrierWithWaitList)

static status clEnqueueMarker(pointer queue, pointer *event) {
    return gl_enqueued(BELOW(clEnqueueMarker, status, (pointer, pointer *))(queue, event), queue, 0, NULL, event);
}

static status clEnqueueSVMFree(pointer queue, uint32_t count, pointer *pointers, pointer callback, pointer data, uint32_t waits, pointer list, pointer *event) {
    /* With a callback the application frees them itself, through clSVMFree. The blocks leave the
     * ledger before the driver can reuse them, and come back if it refuses. */
    gl_object *taken = pointers && !callback ? calloc(count, sizeof *taken) : NULL;
    for (uint32_t i = 0; taken && i < count; i++) gl_take(key(ADDRESS, pointers[i]), &taken[i]);
    status result = BELOW(clEnqueueSVMFree, status, (pointer, uint32_t, pointer *, pointer, pointer, uint32_t, pointer, pointer *))(
        queue, count, pointers, callback, data, waits, list, event);
    for (uint32_t i = 0; taken && result && i < count; i++)
        if (taken[i].key.space) gl_add(taken[i]);
    free(taken);
    return gl_enqueued(result, queue, waits, list, event);
}

/* ---- What the loader calls ---- */

/* The loader fills the empty slots from the layer below. */
#define AS_HOOK(name, slot) [slot] = (function)name,
static const function HOOKS[GL_CL_SLOTS] = {GL_CL_HOOKED(AS_HOOK)};

GL_EXPORT status clGetLayerInfo(uint32_t what, size_t capacity, void *out, size_t *size_out) {
    static const uint32_t version = GL_CL_LAYER_VERSION_100;
    static const char name[] = "pytest-gpuleak";
    size_t size = what == GL_CL_LAYER_NAME ? sizeof name : sizeof version;
    if (what != GL_CL_LAYER_NAME && what != GL_CL_LAYER_API_VERSION) return GL_CL_INVALID_VALUE;
    if (out && capacity < size) return GL_CL_INVALID_VALUE;
    if (out) memcpy(out, what == GL_CL_LAYER_NAME ? (const void *)name : &version, size);
    if (size_out) *size_out = size;
    return 0;
}

GL_EXPORT status clInitLayer(uint32_t count, const function *target, uint32_t *count_out, const function **table_out) {
    if (!target || !count_out || !table_out || count < GL_CL_SLOTS) return GL_CL_INVALID_VALUE;
    /* A process can hold two loaders, such as a wheel's and the system's. Both dispatch through
     * the object itself, so the first one's table serves either. */
    if (!__atomic_exchange_n(&claimed, 1, __ATOMIC_ACQ_REL)) {
        memcpy(gl_below, target, sizeof gl_below);
        __atomic_store_n(&started, 1, __ATOMIC_RELEASE);
    }
    while (!__atomic_load_n(&started, __ATOMIC_ACQUIRE)) continue;
    *count_out = GL_CL_SLOTS;
    *table_out = HOOKS;
    return 0;
}

GL_EXPORT status clInitLayerWithProperties(uint32_t count, const function *target, uint32_t *count_out,
                                           const function **table_out, pointer properties) {
    (void)properties;
    return clInitLayer(count, target, count_out, table_out);
}

GL_EXPORT status clDeinitLayer(void) { return 0; }

GL_EXPORT int gpuleak_opencl_started(void) { return __atomic_load_n(&started, __ATOMIC_ACQUIRE); }
