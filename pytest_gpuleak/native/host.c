/* Two host helpers that Python would do too slowly, or not at all while a test holds the GIL. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define GL_EXPORT __attribute__((visibility("default")))

/* glibc counts the chunks in a thread's cache as in use. Filling every bin before a reading
 * turns up to 240 kB of noise into a constant. */
GL_EXPORT void gpuleak_fill_tcache(void) {
    enum { BINS = 64, DEPTH = 18 };
    void *volatile chunks[DEPTH];
    for (size_t bin = 0; bin < BINS; bin++) {
        for (int i = 0; i < DEPTH; i++) chunks[i] = malloc(24 + 16 * bin);
        for (int i = 0; i < DEPTH; i++) free(chunks[i]);
    }
}

/* glibc's struct mallinfo2. */
typedef struct {
    size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
} malloc_info2;

typedef struct {
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    pid_t pid;
    int stop;
    malloc_info2 (*mallinfo2)(void);
    int64_t peak;
} watch;

static int64_t nanoseconds(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
}

static int64_t resident_bytes(void) {
    char text[128], *second;
    int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, text, sizeof text - 1);
    if (fd >= 0) close(fd);
    if (length <= 0) return 0;
    text[length] = 0;
    strtoll(text, &second, 10);
    return strtoll(second, NULL, 10) * sysconf(_SC_PAGESIZE);
}

static int64_t measure(const watch *w) {
    if (!w->mallinfo2) return resident_bytes();
    malloc_info2 info = w->mallinfo2();
    return (int64_t)(info.uordblks + info.hblkhd);
}

static void *poll_until_stopped(void *argument) {
    watch *w = argument;
    int64_t began = nanoseconds(), pause = 1000000;
    pthread_mutex_lock(&w->mutex);
    while (!w->stop) {
        int64_t due = nanoseconds() + pause, before, value;
        struct timespec until = {due / 1000000000, due % 1000000000};
        pthread_cond_timedwait(&w->wake, &w->mutex, &until);
        if (w->stop) break;
        before = nanoseconds();
        if ((value = measure(w)) > w->peak) w->peak = value;
        /* A fragmented heap is slow to read, and a long test needs fewer looks. */
        pause = 1000000 + 100 * (nanoseconds() - before) + (before - began) / 200;
    }
    pthread_mutex_unlock(&w->mutex);
    return NULL;
}

/* Polls malloc's bytes in use if given mallinfo2, else the resident set. */
GL_EXPORT watch *gpuleak_watch_start(malloc_info2 (*mallinfo2)(void)) {
    watch *w = calloc(1, sizeof *w);
    pthread_condattr_t clock;
    pthread_attr_t attributes;
    sigset_t all, previous;
    int failed;
    if (!w) return NULL;
    w->mallinfo2 = mallinfo2;
    w->pid = getpid();
    pthread_mutex_init(&w->mutex, NULL);
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&w->wake, &clock);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    sigfillset(&all); /* the test's signals must not land on this thread */
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    failed = pthread_create(&w->thread, &attributes, poll_until_stopped, w);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    if (!failed) return w;
    free(w);
    return NULL;
}

/* Returns the highest value seen, or 0 if there was no time to look. */
GL_EXPORT int64_t gpuleak_watch_stop(watch *w) {
    int64_t peak;
    if (!w || w->pid != getpid()) return 0; /* a forked child has no such thread */
    pthread_mutex_lock(&w->mutex);
    w->stop = 1;
    pthread_cond_signal(&w->wake);
    pthread_mutex_unlock(&w->mutex);
    pthread_join(w->thread, NULL);
    peak = w->peak;
    free(w);
    return peak;
}
