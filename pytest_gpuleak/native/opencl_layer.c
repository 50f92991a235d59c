/* An OpenCL loader layer that keeps a ledger of live objects.
 * An object lives while the application holds a reference or a child object needs it. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "ledger.h"
#include "opencl_abi.h"

/* meters/opencl_layer.py lists the counted types in the same order. Each is also a key space. */
enum { MEMORY = 1, CONTEXT, QUEUE, PROGRAM, KERNEL, EVENT, SAMPLER, VIEW, SVM_SPACE };

/* Arguments that only pass through need no more than their size: pointer, size_t, 32 or 64 bits. */
typedef void *P;
typedef size_t Z;
typedef uint32_t U;
typedef uint64_t L;
typedef int32_t status;
typedef void (*function)(void);

#define AS_SLOT(name, slot) SLOT_##name = slot,
enum { GL_CL_HOOKED(AS_SLOT) GL_CL_CALLED(AS_SLOT) };

static function below[GL_CL_SLOTS];
static int started, unset_events;
#define BELOW(name, result, params) ((result(*) params)below[SLOT_##name])
#define INFO(name, object, what, out) \
    (!BELOW(name, status, (P, U, Z, P, Z *))(object, what, sizeof *(out), out, NULL))

static gl_key key(uint32_t space, P handle) { return (gl_key){space, (uintptr_t)handle}; }

static void add_handle(int32_t type, P handle, uint32_t parent_space, P parent) {
    if (handle)
        gl_add((gl_object){.key = key(type, handle), .parent = key(parent_space, parent), .type = type, .amount = 1});
}

/* Sub-buffers and images over a buffer own no storage: they are counted as views. */
static void add_memory(P memory, P context, int is_image) {
    gl_object object = {.key = key(MEMORY, memory), .parent = key(CONTEXT, context), .type = MEMORY};
    P backing = NULL;
    Z size = 0;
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

/* ---- Queues, for draining ---- */

typedef struct queue {
    struct queue *next;
    P handle;
    P marker; /* enqueued by a drain, and not complete yet */
    unsigned references;
    int pinned; /* a drain is using it, so the driver must not destroy it yet */
    unsigned owed; /* releases by the application, put off until the drain is done */
    int used; /* work was enqueued since the last marker */
    int gated; /* some of its unfinished work waits for a user event, perhaps for ever */
} queue;

static pthread_mutex_t queues_mutex = PTHREAD_MUTEX_INITIALIZER, drain_mutex = PTHREAD_MUTEX_INITIALIZER;
static queue *queues, *released;
static int watchers;

/* A fork copies the mutexes but only the calling thread, so one that another thread held would
 * stay locked in the child. queues_mutex is held only briefly, never across a driver call, so the
 * fork waits for it. A drain can take seconds, so the child resets its mutex instead. The child
 * also forgets the markers: the driver threads that would complete them are gone. */
static void before_fork(void) { pthread_mutex_lock(&queues_mutex); }
static void after_fork_in_parent(void) { pthread_mutex_unlock(&queues_mutex); }
static void after_fork_in_child(void) {
    queues = released = NULL;
    pthread_mutex_unlock(&queues_mutex);
    drain_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void guard_forks(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static void add_queue(P handle, P context) {
    L properties = 0;
    queue *q;
    add_handle(QUEUE, handle, CONTEXT, context);
    if (!handle) return;
    if (INFO(clGetCommandQueueInfo, handle, GL_CL_QUEUE_PROPERTIES, &properties) &&
        properties & GL_CL_QUEUE_ON_DEVICE)
        return; /* the host cannot enqueue there */
    if (!(q = calloc(1, sizeof *q))) return;
    q->handle = handle;
    q->references = 1;
    pthread_mutex_lock(&queues_mutex);
    q->next = queues;
    queues = q;
    pthread_mutex_unlock(&queues_mutex);
}

/* A released queue still finishes its work. Its last marker stays, for the next drain. */
static void bury_queue(queue *q) {
    int wanted = q->used && __atomic_load_n(&watchers, __ATOMIC_RELAXED);
    if (q->marker) BELOW(clReleaseEvent, status, (P))(q->marker);
    if (!wanted || BELOW(clEnqueueMarker, status, (P, P *))(q->handle, &q->marker)) {
        free(q);
        return;
    }
    pthread_mutex_lock(&queues_mutex);
    q->next = released;
    released = q;
    pthread_mutex_unlock(&queues_mutex);
}

/* Returns 0 if the driver must not hear of a release yet. */
static int update_queue(P handle, int references, int used) {
    queue *dead = NULL;
    int now = 1;
    pthread_mutex_lock(&queues_mutex);
    for (queue **link = &queues, *q; (q = *link); link = &q->next) {
        if (q->handle != handle) continue;
        q->used |= used;
        if (references < 0 && q->pinned) {
            q->owed++;
            now = 0;
        } else if (!(q->references += references)) {
            *link = q->next;
            dead = q;
        }
        break;
    }
    pthread_mutex_unlock(&queues_mutex);
    if (dead) bury_queue(dead);
    return now;
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + (double)t.tv_nsec / 1e9;
}

static int completes_by(P event, double deadline) {
    for (;;) {
        status state;
        if (!INFO(clGetEventInfo, event, GL_CL_EVENT_STATUS, &state) || state <= GL_CL_COMPLETE) return 1;
        if (now() >= deadline) return 0;
        nanosleep(&(struct timespec){0, 20000}, NULL);
    }
}

/* Notes whether a command waits for an unset user event, directly or through another queue. */
static void note_gates(P handle, U waits, const P *list) {
    for (U i = 0; i < waits && __atomic_load_n(&unset_events, __ATOMIC_RELAXED); i++) {
        P source;
        if (completes_by(list[i], 0) || !INFO(clGetEventInfo, list[i], GL_CL_EVENT_COMMAND_QUEUE, &source)) continue;
        int gated = !source;
        pthread_mutex_lock(&queues_mutex);
        for (queue *q = queues; q; q = q->next) gated |= q->handle == source && q->gated;
        for (queue *q = queues; q; q = q->next) q->gated |= q->handle == handle && gated;
        pthread_mutex_unlock(&queues_mutex);
    }
}

static int is_gated(const queue *q) { return q->gated && __atomic_load_n(&unset_events, __ATOMIC_RELAXED); }

/* clFinish could block for ever, so poll a marker. */
static int drain_queue(queue *q, double deadline) {
    if (q->marker) BELOW(clReleaseEvent, status, (P))(q->marker);
    q->marker = NULL;
    if (BELOW(clEnqueueMarker, status, (P, P *))(q->handle, &q->marker)) {
        q->marker = NULL;
        return 1;
    }
    BELOW(clFlush, status, (P))(q->handle);
    if (!completes_by(q->marker, deadline)) return 0;
    BELOW(clReleaseEvent, status, (P))(q->marker);
    q->marker = NULL;
    return 1;
}

/* Lets go of the markers that complete in time, or with `all` of the others too. A marker
 * keeps its context alive, so none is held for longer than needed. */
static int drain_released(double deadline, double deadline_if_gated, int all) {
    int busy = 0;
    pthread_mutex_lock(&queues_mutex);
    queue *list = released;
    released = NULL;
    pthread_mutex_unlock(&queues_mutex);
    for (queue *q = list, *next; q; q = next) {
        int done = completes_by(q->marker, is_gated(q) ? deadline_if_gated : deadline);
        next = q->next;
        busy += !done;
        if (done || all) {
            BELOW(clReleaseEvent, status, (P))(q->marker);
            free(q);
        } else {
            pthread_mutex_lock(&queues_mutex);
            q->next = released;
            released = q;
            pthread_mutex_unlock(&queues_mutex);
        }
    }
    return busy;
}

/* Called with 1 before a checked test, and with -1 after it. */
GL_EXPORT void gpuleak_opencl_watch(int change) {
    if (!__atomic_add_fetch(&watchers, change, __ATOMIC_RELAXED)) drain_released(0, 0, 1);
}

/* Waits for the work enqueued since the last drain; returns how many queues have not done it.
 * One that has just stopped at a user event counts in `parked` instead: nothing piles up in it yet. */
GL_EXPORT int gpuleak_opencl_drain(double seconds, double seconds_if_gated, int *parked) {
    double deadline = now() + seconds, deadline_if_gated = now() + seconds_if_gated;
    size_t count = 0, capacity = 0;
    int busy = 0;
    queue **work;
    pthread_mutex_lock(&drain_mutex);
    pthread_mutex_lock(&queues_mutex);
    for (queue *q = queues; q; q = q->next) capacity++;
    work = malloc((capacity + 1) * sizeof *work);
    for (queue *q = queues; q && work; q = q->next) {
        if (!q->used) continue;
        q->used = 0;
        q->pinned = 1; /* a driver callback may release the queue while we wait unlocked */
        work[count++] = q;
    }
    pthread_mutex_unlock(&queues_mutex);
    for (size_t i = 0; i < count; i++) {
        queue *q = work[i];
        P handle = q->handle;
        /* Still blocked. Leave it be: even a release would queue more work behind the block. */
        int blocked = q->marker && !completes_by(q->marker, 0);
        pthread_mutex_lock(&queues_mutex);
        int gated = is_gated(q);
        q->gated &= blocked;
        pthread_mutex_unlock(&queues_mutex);
        int done = !blocked && drain_queue(q, gated ? deadline_if_gated : deadline);
        if (!done) ++*(gated && !blocked ? parked : &busy);
        pthread_mutex_lock(&queues_mutex);
        unsigned owed = q->owed;
        q->gated |= gated && !done;
        q->pinned = 0;
        q->owed = 0;
        pthread_mutex_unlock(&queues_mutex);
        while (owed--)
            if (update_queue(handle, -1, 0)) BELOW(clReleaseCommandQueue, status, (P))(handle);
    }
    pthread_mutex_unlock(&drain_mutex);
    free(work);
    return busy + drain_released(deadline, deadline_if_gated, 1);
}

/* ---- Hooks ---- */

#define CREATES(name, record, params, args)         \
    static P name params {                          \
        P made = BELOW(name, P, params) args;       \
        record;                                     \
        return made;                                \
    }
#define IN_CONTEXT(type) add_handle(type, made, CONTEXT, a)

CREATES(clCreateContext, add_handle(CONTEXT, made, 0, NULL), (P a, U b, P c, P d, P e, P f), (a, b, c, d, e, f))
CREATES(clCreateContextFromType, add_handle(CONTEXT, made, 0, NULL), (P a, L b, P c, P d, P e), (a, b, c, d, e))
CREATES(clCreateCommandQueue, add_queue(made, a), (P a, P b, L c, P d), (a, b, c, d))
CREATES(clCreateCommandQueueWithProperties, add_queue(made, a), (P a, P b, P c, P d), (a, b, c, d))
CREATES(clCreateBuffer, add_memory(made, a, 0), (P a, L b, Z c, P d, P e), (a, b, c, d, e))
CREATES(clCreateBufferWithProperties, add_memory(made, a, 0), (P a, P b, L c, Z d, P e, P f), (a, b, c, d, e, f))
CREATES(clCreateSubBuffer, add_memory(made, NULL, 0), (P a, L b, U c, P d, P e), (a, b, c, d, e))
CREATES(clCreateImage, add_memory(made, a, 1), (P a, L b, P c, P d, P e, P f), (a, b, c, d, e, f))
CREATES(clCreateImageWithProperties, add_memory(made, a, 1), (P a, P b, L c, P d, P e, P f, P g), (a, b, c, d, e, f, g))
CREATES(clCreateImage2D, add_memory(made, a, 0), (P a, L b, P c, Z d, Z e, Z f, P g, P h), (a, b, c, d, e, f, g, h))
CREATES(clCreateImage3D, add_memory(made, a, 0), (P a, L b, P c, Z d, Z e, Z f, Z g, Z h, P i, P j),
        (a, b, c, d, e, f, g, h, i, j))
CREATES(clCreatePipe, add_memory(made, a, 0), (P a, L b, U c, U d, P e, P f), (a, b, c, d, e, f))
CREATES(clCreateSampler, IN_CONTEXT(SAMPLER), (P a, U b, U c, U d, P e), (a, b, c, d, e))
CREATES(clCreateSamplerWithProperties, IN_CONTEXT(SAMPLER), (P a, P b, P c), (a, b, c))
CREATES(clCreateProgramWithSource, IN_CONTEXT(PROGRAM), (P a, U b, P c, P d, P e), (a, b, c, d, e))
CREATES(clCreateProgramWithBinary, IN_CONTEXT(PROGRAM), (P a, U b, P c, P d, P e, P f, P g), (a, b, c, d, e, f, g))
CREATES(clCreateProgramWithBuiltInKernels, IN_CONTEXT(PROGRAM), (P a, U b, P c, P d, P e), (a, b, c, d, e))
CREATES(clCreateProgramWithIL, IN_CONTEXT(PROGRAM), (P a, P b, Z c, P d), (a, b, c, d))
CREATES(clLinkProgram, IN_CONTEXT(PROGRAM), (P a, U b, P c, P d, U e, P f, P g, P h, P i), (a, b, c, d, e, f, g, h, i))
CREATES(clCreateKernel, add_handle(KERNEL, made, PROGRAM, a), (P a, P b, P c), (a, b, c))
CREATES(clCloneKernel, add_handle(KERNEL, made, 0, NULL), (P a, P b), (a, b))

static status clCreateKernelsInProgram(P program, U capacity, P *kernels, U *count_out) {
    U count = 0;
    status result = BELOW(clCreateKernelsInProgram, status, (P, U, P *, U *))(program, capacity, kernels, &count);
    if (result) return result;
    if (count_out) *count_out = count;
    for (U i = 0; kernels && i < count && i < capacity; i++) add_handle(KERNEL, kernels[i], PROGRAM, program);
    return result;
}

static P clCreateUserEvent(P context, P error) {
    P event = BELOW(clCreateUserEvent, P, (P, P))(context, error);
    add_handle(EVENT, event, CONTEXT, context);
    if (event) __atomic_add_fetch(&unset_events, 1, __ATOMIC_RELAXED);
    return event;
}

static status clSetUserEventStatus(P event, status state) {
    status result = BELOW(clSetUserEventStatus, status, (P, status))(event, state);
    if (!result) __atomic_sub_fetch(&unset_events, 1, __ATOMIC_RELAXED);
    return result;
}

static P clSVMAlloc(P context, L flags, Z size, U alignment) {
    P made = BELOW(clSVMAlloc, P, (P, L, Z, U))(context, flags, size, alignment);
    if (made) gl_add((gl_object){.key = key(SVM_SPACE, made), .type = MEMORY, .amount = (int64_t)size});
    return made;
}

static void clSVMFree(P context, P pointer) {
    gl_release(key(SVM_SPACE, pointer));
    BELOW(clSVMFree, void, (P, P))(context, pointer);
}

/* The ledger lets go first: once the driver has, another thread may be given the same handle. */
#define COUNTS_REFERENCES(noun, space)                                \
    static status clRetain##noun(P handle) {                          \
        status result = BELOW(clRetain##noun, status, (P))(handle);   \
        if (!result) gl_retain(key(space, handle));                   \
        if (!result && space == QUEUE) update_queue(handle, 1, 0);    \
        return result;                                                \
    }                                                                 \
    static status clRelease##noun(P handle) {                         \
        gl_release(key(space, handle));                               \
        if (space == QUEUE && !update_queue(handle, -1, 0)) return 0; \
        if (space == CONTEXT || space == QUEUE) drain_released(0, 0, 0); \
        return BELOW(clRelease##noun, status, (P))(handle);           \
    }

COUNTS_REFERENCES(Context, CONTEXT)
COUNTS_REFERENCES(CommandQueue, QUEUE)
COUNTS_REFERENCES(MemObject, MEMORY)
COUNTS_REFERENCES(Sampler, SAMPLER)
COUNTS_REFERENCES(Program, PROGRAM)
COUNTS_REFERENCES(Kernel, KERNEL)
COUNTS_REFERENCES(Event, EVENT)

static status enqueued(status result, P q, U waits, P list, P *event) {
    if (result) return result;
    note_gates(q, waits, list);
    update_queue(q, 0, 1);
    if (event) add_handle(EVENT, *event, QUEUE, q);
    return result;
}

#define SPREAD(...) __VA_ARGS__
/* Most commands end in a wait list and an event; `params` and `args` are the ones before. */
#define ENQUEUES(name, params, args)                                                               \
    static status name(SPREAD params, U waits, P list, P *event) {                                 \
        return enqueued(BELOW(name, status, (SPREAD params, U, P, P *))(SPREAD args, waits, list, event), q, waits, list, event); \
    }
#define MAPS(name, params, args)                                                                   \
    static P name(SPREAD params, U waits, P list, P *event, status *error) {                       \
        status result = 0;                                                                         \
        P mapped = BELOW(name, P, (SPREAD params, U, P, P *, status *))(SPREAD args, waits, list, event, &result); \
        if (error) *error = result;                                                                \
        enqueued(result, q, waits, list, event);                                                   \
        return mapped;                                                                             \
    }

ENQUEUES(clEnqueueReadBuffer, (P q, P a, U b, Z c, Z d, P e), (q, a, b, c, d, e))
ENQUEUES(clEnqueueWriteBuffer, (P q, P a, U b, Z c, Z d, P e), (q, a, b, c, d, e))
ENQUEUES(clEnqueueCopyBuffer, (P q, P a, P b, Z c, Z d, Z e), (q, a, b, c, d, e))
ENQUEUES(clEnqueueReadBufferRect, (P q, P a, U b, P c, P d, P e, Z f, Z g, Z h, Z i, P j), (q, a, b, c, d, e, f, g, h, i, j))
ENQUEUES(clEnqueueWriteBufferRect, (P q, P a, U b, P c, P d, P e, Z f, Z g, Z h, Z i, P j), (q, a, b, c, d, e, f, g, h, i, j))
ENQUEUES(clEnqueueCopyBufferRect, (P q, P a, P b, P c, P d, P e, Z f, Z g, Z h, Z i), (q, a, b, c, d, e, f, g, h, i))
ENQUEUES(clEnqueueFillBuffer, (P q, P a, P b, Z c, Z d, Z e), (q, a, b, c, d, e))
ENQUEUES(clEnqueueReadImage, (P q, P a, U b, P c, P d, Z e, Z f, P g), (q, a, b, c, d, e, f, g))
ENQUEUES(clEnqueueWriteImage, (P q, P a, U b, P c, P d, Z e, Z f, P g), (q, a, b, c, d, e, f, g))
ENQUEUES(clEnqueueCopyImage, (P q, P a, P b, P c, P d, P e), (q, a, b, c, d, e))
ENQUEUES(clEnqueueCopyImageToBuffer, (P q, P a, P b, P c, P d, Z e), (q, a, b, c, d, e))
ENQUEUES(clEnqueueCopyBufferToImage, (P q, P a, P b, Z c, P d, P e), (q, a, b, c, d, e))
ENQUEUES(clEnqueueFillImage, (P q, P a, P b, P c, P d), (q, a, b, c, d))
ENQUEUES(clEnqueueUnmapMemObject, (P q, P a, P b), (q, a, b))
ENQUEUES(clEnqueueMigrateMemObjects, (P q, U a, P b, L c), (q, a, b, c))
ENQUEUES(clEnqueueNDRangeKernel, (P q, P a, U b, P c, P d, P e), (q, a, b, c, d, e))
ENQUEUES(clEnqueueTask, (P q, P a), (q, a))
ENQUEUES(clEnqueueNativeKernel, (P q, P a, P b, Z c, U d, P e, P f), (q, a, b, c, d, e, f))
ENQUEUES(clEnqueueMarkerWithWaitList, (P q), (q))
ENQUEUES(clEnqueueBarrierWithWaitList, (P q), (q))
ENQUEUES(clEnqueueAcquireGLObjects, (P q, U a, P b), (q, a, b))
ENQUEUES(clEnqueueReleaseGLObjects, (P q, U a, P b), (q, a, b))
ENQUEUES(clEnqueueSVMMemcpy, (P q, U a, P b, P c, Z d), (q, a, b, c, d))
ENQUEUES(clEnqueueSVMMemFill, (P q, P a, P b, Z c, Z d), (q, a, b, c, d))
ENQUEUES(clEnqueueSVMMap, (P q, U a, L b, P c, Z d), (q, a, b, c, d))
ENQUEUES(clEnqueueSVMUnmap, (P q, P a), (q, a))
ENQUEUES(clEnqueueSVMMigrateMem, (P q, U a, P b, P c, L d), (q, a, b, c, d))
MAPS(clEnqueueMapBuffer, (P q, P a, U b, L c, Z d, Z e), (q, a, b, c, d, e))
MAPS(clEnqueueMapImage, (P q, P a, U b, L c, P d, P e, P f, P g), (q, a, b, c, d, e, f, g))

static status clEnqueueMarker(P q, P *event) {
    return enqueued(BELOW(clEnqueueMarker, status, (P, P *))(q, event), q, 0, NULL, event);
}

static status clEnqueueSVMFree(P q, U count, P *pointers, P callback, P data, U waits, P list, P *event) {
    /* With a callback the application frees them itself, through clSVMFree. The blocks leave the
     * ledger before the driver can reuse them, and come back if it refuses. */
    gl_object *taken = pointers && !callback ? calloc(count, sizeof *taken) : NULL;
    for (U i = 0; taken && i < count; i++) gl_take(key(SVM_SPACE, pointers[i]), &taken[i]);
    status result = BELOW(clEnqueueSVMFree, status, (P, U, P *, P, P, U, P, P *))(
        q, count, pointers, callback, data, waits, list, event);
    for (U i = 0; taken && result && i < count; i++)
        if (taken[i].key.space) gl_add(taken[i]);
    free(taken);
    return enqueued(result, q, waits, list, event);
}

/* ---- What the loader calls ---- */

/* The loader fills the empty slots from the layer below. */
#define AS_HOOK(name, slot) [slot] = (function)name,
static const function HOOKS[GL_CL_SLOTS] = {GL_CL_HOOKED(AS_HOOK)};

GL_EXPORT status clGetLayerInfo(U what, Z capacity, void *out, Z *size_out) {
    static const U version = GL_CL_LAYER_VERSION_100;
    static const char name[] = "pytest-gpuleak";
    Z size = what == GL_CL_LAYER_NAME ? sizeof name : sizeof version;
    if (what != GL_CL_LAYER_NAME && what != GL_CL_LAYER_API_VERSION) return GL_CL_INVALID_VALUE;
    if (out && capacity < size) return GL_CL_INVALID_VALUE;
    if (out) memcpy(out, what == GL_CL_LAYER_NAME ? (const void *)name : &version, size);
    if (size_out) *size_out = size;
    return 0;
}

GL_EXPORT status clInitLayer(U count, const function *target, U *count_out, const function **table_out) {
    if (!target || !count_out || !table_out || count < GL_CL_SLOTS) return GL_CL_INVALID_VALUE;
    /* A process can hold two loaders, such as a wheel's and the system's. Both dispatch through
     * the object itself, so the first one's table serves either. */
    pthread_mutex_lock(&queues_mutex);
    if (!started) memcpy(below, target, sizeof below);
    __atomic_add_fetch(&started, 1, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&queues_mutex);
    *count_out = GL_CL_SLOTS;
    *table_out = HOOKS;
    return 0;
}

GL_EXPORT status clInitLayerWithProperties(U count, const function *target, U *count_out,
                                           const function **table_out, P properties) {
    (void)properties;
    return clInitLayer(count, target, count_out, table_out);
}

GL_EXPORT status clDeinitLayer(void) { return 0; }

GL_EXPORT int gpuleak_opencl_started(void) { return __atomic_load_n(&started, __ATOMIC_ACQUIRE); }
