/* Turns CUPTI's driver-API callbacks into ledger entries. */
#include "cuda_ledger.h"

#include "cuda_abi.h"

enum action {
    NOTHING, CREATE, DESTROY, RETAIN, ALLOC, ALLOC_PITCH, ALLOC_ASYNC, ALLOC_POOL, FREE_ASYNC,
    REGISTER, ARRAY_2D, ARRAY_3D, ARRAY_MIPMAP, ALLOC_PHYSICAL, MAP, UNMAP, BORROW_GRAPH, END_CAPTURE
};

enum space {
    MEMORY = 1, PINNED, REGISTERED, ARRAY, MIPMAP, PHYSICAL, MAPPING,
    STREAM, EVENT, MODULE, LIBRARY, GRAPH, GRAPH_EXEC, CAPTURE, CONTEXT
};

static const struct { int32_t type; int dies_with_context; } SPACES[] = {
    [MEMORY] = {GL_DEVICE_BYTES, 1}, [PINNED] = {GL_PINNED_BYTES, 1},
    [REGISTERED] = {GL_PINNED_BYTES, 1}, [ARRAY] = {GL_DEVICE_BYTES, 1},
    [MIPMAP] = {GL_DEVICE_BYTES, 1}, [PHYSICAL] = {GL_DEVICE_BYTES, 0},
    [MAPPING] = {GL_UNCOUNTED, 0}, [STREAM] = {GL_STREAMS, 1},
    [EVENT] = {GL_EVENTS, 1}, [MODULE] = {GL_MODULES, 1},
    [LIBRARY] = {GL_MODULES, 0}, [GRAPH] = {GL_GRAPHS, 0},
    [GRAPH_EXEC] = {GL_GRAPHS, 1}, [CAPTURE] = {GL_UNCOUNTED, 1},
    [CONTEXT] = {GL_CONTEXTS, 1},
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

void gpuleak_cuda_bind(const gl_driver *functions) { driver = *functions; }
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

static void add(const gl_callback_data *call, enum space space, uint64_t handle, int64_t amount) {
    if (handle) gl_add(describe(call, space, handle, amount));
}

/* While a stream is captured, its allocations and frees are only nodes of a graph. */
static int capturing(uint32_t id, uint64_t stream) {
    int status = 0;
    if (!stream) {
        const char *end = CALLS[id].name;
        while (end[1]) end++;
        if (*end != 'z') return 0; /* not a _ptsz call: the legacy stream, which is never captured */
        stream = GL_STREAM_PER_THREAD;
    }
    return !driver.is_capturing(stream, &status) && status;
}

static void add_async(const gl_callback_data *call, uint32_t id, uint64_t address, size_t size, uint64_t stream) {
    gl_object object = describe(call, MEMORY, address, (int64_t)size);
    object.owner = 0; /* it belongs to a pool, which outlives contexts */
    if (address && !capturing(id, stream)) gl_add(object);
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
 * already have been given the same handle. */
static void before_destroy(const gl_callback_data *call, enum space space, uint64_t handle) {
    uint64_t base;
    size_t size = 1;
    if (!handle) {
        __atomic_add_fetch(&gpuleak_cuda_pings, 1, __ATOMIC_RELAXED);
    } else if (gl_take((gl_key){space, handle}, &pending.object)) {
        pending.state = TAKEN;
    } else if (space >= STREAM || (space <= REGISTERED && !driver.address_range(&base, &size, handle))) {
        /* Older than the subscription. Uncounted, a ring of buffers would read as growth. */
        pending.object = describe(call, space, handle, (int64_t)size);
        pending.state = OLDER;
    }
}

static void after_destroy(int failed) {
    if (pending.state == TAKEN && failed && !gl_retain(pending.object.key)) gl_add(pending.object);
    if (pending.state == OLDER && !failed)
        gl_adjust(pending.object.type, pending.object.device, -pending.object.amount);
    pending.state = UNTOUCHED;
}

static void unmap(gl_range_params range) {
    gl_object mapping;
    for (uint64_t at = range.address; at < range.address + range.size; at += (uint64_t)mapping.amount)
        if (!gl_take((gl_key){MAPPING, at}, &mapping) || !mapping.amount) return;
}

static void on_enter(uint32_t id, const gl_callback_data *call) {
    enum space space = CALLS[id].space;
    if (CALLS[id].action == DESTROY) {
        pending.state = UNTOUCHED;
        before_destroy(call, space, ((const gl_destroy_params *)call->params)->handle);
    } else if (CALLS[id].action == FREE_ASYNC) {
        const gl_free_async_params *p = call->params;
        pending.state = UNTOUCHED;
        if (!capturing(id, p->stream)) before_destroy(call, space, p->handle);
    } else if (CALLS[id].action == UNMAP) {
        unmap(*(const gl_range_params *)call->params);
    }
}

static void on_success(uint32_t id, const gl_callback_data *call) {
    enum space space = CALLS[id].space;
    switch (CALLS[id].action) {
    case CREATE:
        add(call, space, *((const gl_create_params *)call->params)->out, 1);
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
        int on_device = p->prop->location_type == GL_LOCATION_DEVICE;
        gl_add((gl_object){.key = {space, *p->out}, .type = on_device ? GL_DEVICE_BYTES : GL_PINNED_BYTES,
                           .device = on_device ? p->prop->location_id : 0, .amount = (int64_t)p->size});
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
