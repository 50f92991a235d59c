/* Plays the loader and the driver: threads use the layer while others drain it and fork.
 * Exits 0 if all adds up, no released queue was touched, and no child hung. */
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ledger.h"
#include "opencl_abi.h"

#define AS_SLOT(name, slot) name = slot,
enum { GL_CL_HOOKED(AS_SLOT) GL_CL_CALLED(AS_SLOT) };
enum { THREADS = 4, ROUNDS = 3000, FORKS = 40, SIZE = 4096, MEMORY = 1, QUEUES = 3 };

typedef void (*function)(void);
typedef struct { int references; } object;

int clInitLayer(uint32_t count, const function *target, uint32_t *count_out, const function **table);
int gpuleak_opencl_drain(double seconds, double seconds_if_gated, int *parked);
void gpuleak_opencl_watch(int change);

static const function *layer;
static object context;
static int finished;

/* The driver frees its objects, so that the sanitizers see any later use. */
static object *create(void) {
    object *made = malloc(sizeof *made);
    made->references = 1;
    return made;
}
static int retain(object *it) { return __atomic_add_fetch(&it->references, 1, __ATOMIC_ACQ_REL), 0; }
static int release(object *it) {
    if (!__atomic_sub_fetch(&it->references, 1, __ATOMIC_ACQ_REL)) free(it);
    return 0;
}
static int flush(object *queue) { return __atomic_load_n(&queue->references, __ATOMIC_ACQUIRE) < 1; }
static int marker(object *queue, object **event) { return *event = create(), flush(queue); }
static int barrier(object *queue) { return flush(queue); }
static int refuse(void) { return GL_CL_INVALID_VALUE; }
static int info(object *it, uint32_t what, size_t size, void *out) {
    memset(out, 0, size);
    if (what == GL_CL_MEM_SIZE) *(size_t *)out = SIZE;
    return flush(it);
}

#define CALL(name, result, types, ...) ((result(*) types)layer[name])(__VA_ARGS__)
#define ONE(name, it) CALL(name, int, (void *), it)

static void use_a_queue(void) {
    void *queue = CALL(clCreateCommandQueue, void *, (void *, void *, uint64_t, void *), &context, NULL, 0, NULL);
    void *buffer = CALL(clCreateBuffer, void *, (void *, uint64_t, size_t, void *, void *), &context, 0, SIZE, NULL, NULL);
    ONE(clRetainCommandQueue, queue);
    assert(!CALL(clEnqueueBarrierWithWaitList, int, (void *, uint32_t, void *, void *), queue, 0, NULL, NULL));
    ONE(clReleaseCommandQueue, queue);
    ONE(clReleaseMemObject, buffer);
    ONE(clReleaseCommandQueue, queue);
}

static void *work(void *unused) {
    for (int round = 0; round < ROUNDS; round++) use_a_queue();
    return unused;
}

static void *drain(void *unused) {
    for (int parked = 0; !__atomic_load_n(&finished, __ATOMIC_RELAXED);)
        assert(!gpuleak_opencl_drain(1, 1, &parked));
    return unused;
}

static void fork_and_use_the_layer(void) {
    int status, parked = 0;
    pid_t child = fork();
    if (!child) {
        alarm(20);
        /* These take every mutex but allocate nothing: a sanitizer's own locks may be held. */
        ONE(clRetainCommandQueue, &context);
        gpuleak_opencl_watch(-1);
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
        gpuleak_opencl_drain(0, 0, &parked);
#endif
        _exit(parked);
    }
    assert(waitpid(child, &status, 0) == child && status == 0);
}

static int64_t total(int type) {
    int64_t totals[GL_TYPES], peaks[GL_TYPES];
    gpuleak_read(0, totals, peaks);
    return totals[type];
}

static void a_refused_free_frees_nothing(void) {
    void *block = CALL(clSVMAlloc, void *, (void *, uint64_t, size_t, uint32_t), &context, 0, SIZE, 0);
    assert(CALL(clEnqueueSVMFree, int, (void *, uint32_t, void *, void *, void *, uint32_t, void *, void *),
                &context, 1, &block, NULL, NULL, 0, NULL, NULL));
    assert(total(MEMORY) == SIZE);
    CALL(clSVMFree, void, (void *, void *), &context, block);
    free(block);
}

int main(void) {
    static const function driver[GL_CL_SLOTS] = {
        [clCreateCommandQueue] = (function)create, [clCreateBuffer] = (function)create,
        [clSVMAlloc] = (function)create, [clSVMFree] = (function)refuse, [clEnqueueSVMFree] = (function)refuse,
        [clRetainCommandQueue] = (function)retain, [clReleaseCommandQueue] = (function)release,
        [clReleaseMemObject] = (function)release, [clReleaseEvent] = (function)release,
        [clEnqueueMarker] = (function)marker, [clEnqueueBarrierWithWaitList] = (function)barrier,
        [clFlush] = (function)flush, [clGetEventInfo] = (function)info,
        [clGetMemObjectInfo] = (function)info, [clGetCommandQueueInfo] = (function)info,
    };
    pthread_t threads[THREADS], drainer;
    uint32_t count;
    assert(!clInitLayer(GL_CL_SLOTS, driver, &count, &layer));
    gpuleak_opencl_watch(1);
    pthread_create(&drainer, NULL, drain, NULL);
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, NULL);
    for (int i = 0; i < FORKS; i++) fork_and_use_the_layer();
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    __atomic_store_n(&finished, 1, __ATOMIC_RELAXED);
    pthread_join(drainer, NULL);
    gpuleak_opencl_watch(-1);
    a_refused_free_frees_nothing();
    assert(total(MEMORY) == 0 && total(QUEUES) == 0);
    return 0;
}
