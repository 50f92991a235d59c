/* Following OpenCL queues, so that their work can be waited for with a time limit. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "opencl_layer.h"

typedef struct queue {
    struct queue *next;
    pointer handle;
    pointer marker; /* enqueued by a drain, and not complete yet */
    unsigned references;
    int pinned; /* a drain is using it, so the driver must not destroy it yet */
    unsigned owed; /* releases by the application, put off until the drain is done */
    int used; /* work was enqueued since the last marker */
    int gated; /* some of its unfinished work waits for a user event, perhaps for ever */
} queue;

static pthread_mutex_t queues_mutex = PTHREAD_MUTEX_INITIALIZER, drain_mutex = PTHREAD_MUTEX_INITIALIZER;
static queue *queues, *released;
static int watchers, unset_events;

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

void gl_add_queue(pointer handle) {
    uint64_t properties = 0;
    queue *q;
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
    if (q->marker) BELOW(clReleaseEvent, status, (pointer))(q->marker);
    if (!wanted || BELOW(clEnqueueMarker, status, (pointer, pointer *))(q->handle, &q->marker)) {
        free(q);
        return;
    }
    pthread_mutex_lock(&queues_mutex);
    q->next = released;
    released = q;
    pthread_mutex_unlock(&queues_mutex);
}

/* Returns 0 if the driver must not hear of a release yet. */
int gl_update_queue(pointer handle, int references, int used) {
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

static int completes_by(pointer event, double deadline) {
    for (;;) {
        status state;
        if (!INFO(clGetEventInfo, event, GL_CL_EVENT_STATUS, &state) || state <= GL_CL_COMPLETE) return 1;
        if (now() >= deadline) return 0;
        nanosleep(&(struct timespec){0, 20000}, NULL);
    }
}

/* Notes whether a command waits for an unset user event, directly or through another queue. */
void gl_note_gates(pointer handle, uint32_t waits, const pointer *list) {
    for (uint32_t i = 0; i < waits && __atomic_load_n(&unset_events, __ATOMIC_RELAXED); i++) {
        pointer source;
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
    if (q->marker) BELOW(clReleaseEvent, status, (pointer))(q->marker);
    q->marker = NULL;
    if (BELOW(clEnqueueMarker, status, (pointer, pointer *))(q->handle, &q->marker)) {
        q->marker = NULL;
        return 1;
    }
    BELOW(clFlush, status, (pointer))(q->handle);
    if (!completes_by(q->marker, deadline)) return 0;
    BELOW(clReleaseEvent, status, (pointer))(q->marker);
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
            BELOW(clReleaseEvent, status, (pointer))(q->marker);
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

void gl_drop_finished_markers(void) { drain_released(0, 0, 0); }

void gl_count_unset_events(int change) { __atomic_add_fetch(&unset_events, change, __ATOMIC_RELAXED); }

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
        pointer handle = q->handle;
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
            if (gl_update_queue(handle, -1, 0)) BELOW(clReleaseCommandQueue, status, (pointer))(handle);
    }
    pthread_mutex_unlock(&drain_mutex);
    free(work);
    return busy + drain_released(deadline, deadline_if_gated, 1);
}
