/* Plays CUPTI and the driver: many threads drive the ledger's callback. Exits 0 if all adds up. */
#include <assert.h>
#include <pthread.h>

#include "cuda_abi.h"
#include "cuda_ledger.h"

#define AS_ID(name, id, action, space) name = id,
enum { GL_DRIVER_CALLS(AS_ID) };
enum { THREADS = 8, ROUNDS = 4000, CAPTURED = 77, GRAPH = 78, OLD_BLOCK = 5, HOST_BLOCK = 6, OLD_SIZE = 512, MIB = 1 << 20 };

static __thread int device;
static int finished;

static int context_device(int *out) { return *out = device, 0; }
static int capture_info(uint64_t stream, int *status, uint64_t *id, uint64_t *graph, void *nodes, size_t *count) {
    return *status = stream == CAPTURED, *id = 1, *graph = GRAPH, nodes || count;
}
static int pointer_attributes(unsigned count, const int *attributes, void **values, uint64_t address) {
    return *(int *)values[0] = address == HOST_BLOCK ? GL_MEMORY_TYPE_HOST : 2, !count || !attributes;
}
static int address_range(uint64_t *base, size_t *size, uint64_t address) {
    return *base = address, *size = OLD_SIZE, address != OLD_BLOCK;
}

static void *context(void) { return (void *)(uintptr_t)(100 + device); }

static void call_returning(int result, uint32_t id, const void *params) {
    gl_callback_data data = {GL_API_ENTER, "", params, &result, "", context(), (uint32_t)device};
    gpuleak_cuda_callback(NULL, GL_DOMAIN_DRIVER, id, &data);
    data.site = GL_API_EXIT;
    gpuleak_cuda_callback(NULL, GL_DOMAIN_DRIVER, id, &data);
}

#define CALL(id, type, ...) call_returning(0, id, &(gl_##type##_params){__VA_ARGS__})

static int64_t total(int on, int type) {
    int64_t totals[GL_TYPES], peaks[GL_TYPES];
    gpuleak_read(on, totals, peaks);
    assert(peaks[type] >= totals[type]);
    return totals[type];
}

static void *allocate(void *number) {
    device = (uintptr_t)number % 2;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t kept = ((uintptr_t)number + 1) << 32 | round << 8, brief = kept + 1;
        CALL(cuMemAlloc_v2, alloc, &kept, 4096);
        CALL(cuMemAllocAsync, async, &brief, 999, 1);
        CALL(cuStreamCreate, create, &kept); /* the same number, in another space */
        CALL(cuMemHostAlloc, alloc, &brief, 64);
        CALL(cuMemFreeAsync, free_async, brief, 1);
        CALL(cuMemFreeHost, destroy, brief);
        if (round % 2) CALL(cuStreamDestroy_v2, destroy, kept);
    }
    return NULL;
}

static void *watch(void *unused) {
    static gl_survivor some[4];
    for (int turn = 0; !__atomic_load_n(&finished, __ATOMIC_RELAXED) && turn < 200; turn++) {
        assert(total(0, GL_DEVICE_BYTES) >= 0);
        gpuleak_trace(turn % 2);
        gpuleak_survivors(0, some, 4);
    }
    gpuleak_trace(0);
    return unused;
}

static void many_threads(void) {
    pthread_t threads[THREADS], watcher;
    pthread_create(&watcher, NULL, watch, NULL);
    for (uintptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, allocate, (void *)i);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    __atomic_store_n(&finished, 1, __ATOMIC_RELAXED);
    pthread_join(watcher, NULL);
    for (int on = 0; on < 2; on++) {
        assert(total(on, GL_DEVICE_BYTES) == THREADS / 2 * ROUNDS * 4096);
        assert(total(on, GL_STREAMS) == THREADS / 2 * ROUNDS / 2);
    }
    assert(total(0, GL_PINNED_BYTES) == 0);

    gpuleak_cuda_callback(NULL, GL_DOMAIN_RESOURCE, GL_CONTEXT_DESTROYING, &(gl_resource_data){context()});
    assert(total(0, GL_DEVICE_BYTES) == 0 && total(0, GL_STREAMS) == 0);
    assert(total(1, GL_DEVICE_BYTES) == THREADS / 2 * ROUNDS * 4096);
}

static void expect_bytes(int64_t bytes) {
    assert(total(0, GL_DEVICE_BYTES) == bytes);
    gpuleak_clear();
}

static void each_kind(void) {
    uint64_t handle = 1000;
    size_t pitch = 1024;
    gl_allocation_prop on_device = {.location_type = GL_LOCATION_DEVICE};

    call_returning(2, cuMemAlloc_v2, &(gl_alloc_params){&handle, 4096});
    expect_bytes(0);
    CALL(cuMemAllocManaged, alloc, &handle, 4096);
    call_returning(1, cuMemFree_v2, &(gl_destroy_params){handle});
    expect_bytes(4096);
    CALL(cuMemAllocPitch_v2, pitch, &handle, &pitch, 1000, 8);
    expect_bytes(8192);
    CALL(cuMemAllocAsync, async, &handle, 4096, CAPTURED);
    expect_bytes(0);
    CALL(cuMemFree_v2, destroy, OLD_BLOCK);
    expect_bytes(-OLD_SIZE);
    CALL(cuArrayCreate_v2, array, &handle, &(gl_array_2d){64, 32, 0x20, 4});
    expect_bytes(64 * 32 * 16);
    CALL(cuMipmappedArrayCreate, mipmap, &handle, &(gl_array_3d){4, 4, 0, 0x01, 1, 0}, 9);
    expect_bytes(16 + 4 + 1);

    CALL(cuMemCreate, physical, &handle, 2 * MIB, &on_device);
    CALL(cuMemMap, map, 16 * MIB, MIB, 0, handle);
    CALL(cuMemMap, map, 17 * MIB, MIB, MIB, handle);
    CALL(cuMemRelease, destroy, handle);
    assert(total(0, GL_DEVICE_BYTES) == 2 * MIB);
    CALL(cuMemUnmap, range, 16 * MIB, 2 * MIB);
    expect_bytes(0);

    CALL(cuStreamBeginCaptureToGraph, destroy, 9);
    CALL(cuStreamEndCapture, end_capture, 9, &handle);
    assert(total(0, GL_GRAPHS) == 0);
    CALL(cuStreamEndCapture, end_capture, 9, &handle);
    assert(total(0, GL_GRAPHS) == 1);
}

static void graphs(void) {
    uint64_t kept = 2000, brief = 3000, runnable = 4000;
    gl_node freeing = {.type = GL_NODE_FREE, .freed = kept};
    CALL(cuMemAllocAsync, async, &kept, 4096, CAPTURED);
    CALL(cuMemAllocAsync, async, &brief, MIB, CAPTURED);
    CALL(cuMemFreeAsync, free_async, brief, CAPTURED);
    CALL(cuGraphInstantiateWithFlags, instantiate, &runnable, GRAPH);
    CALL(cuGraphDestroy, destroy, GRAPH);
    assert(total(0, GL_DEVICE_BYTES) == 0);
    for (int launch = 0; launch < 2; launch++) CALL(cuGraphLaunch, destroy, runnable);
    assert(total(0, GL_DEVICE_BYTES) == 4096);
    CALL(cuGraphExecDestroy, destroy, runnable);

    CALL(cuGraphAddNode, node, NULL, GRAPH, NULL, 0, &freeing);
    CALL(cuGraphInstantiateWithFlags, instantiate, &runnable, GRAPH);
    CALL(cuGraphLaunch, destroy, runnable);
    expect_bytes(0);
}

static void older_objects(void) {
    uint64_t handle = HOST_BLOCK;
    CALL(cuMemAllocFromPoolAsync, pool, &handle, 4096, NULL, 1);
    assert(total(0, GL_PINNED_BYTES) == 4096);
    for (int launch = 0; launch < 3; launch++) CALL(cuMemFreeAsync, free_async, OLD_BLOCK, 1);
    expect_bytes(-OLD_SIZE);

    for (handle = 5000; handle < 5010; handle++) { /* a ring */
        CALL(cuArrayDestroy, destroy, handle - 5);
        CALL(cuArrayCreate_v2, array, &handle, &(gl_array_2d){64, 1, 0x01, 1});
    }
    assert(total(0, GL_DEVICE_BYTES) == 0);
    CALL(cuArrayCreate_v2, array, &handle, &(gl_array_2d){64, 1, 0x01, 1});
    expect_bytes(64);
}

int main(void) {
    void (*parts[])(void) = {many_threads, each_kind, graphs, older_objects};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        gpuleak_cuda_begin(&(gl_driver){context_device, address_range, capture_info, pointer_attributes});
        parts[i]();
    }
    return 0;
}
