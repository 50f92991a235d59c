/* Host helpers that Python would do too slowly, or not at all while a test holds the GIL. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define GL_EXPORT __attribute__((visibility("default")))

static int note_changes(struct dl_phdr_info *info, size_t size, void *changes) {
    (void)size;
    *(int *)changes = (int)(info->dlpi_adds + info->dlpi_subs);
    return 1;
}

/* A number that changes whenever a shared library is loaded or unloaded. */
GL_EXPORT int gpuleak_library_changes(void) {
    int changes = 0;
    dl_iterate_phdr(note_changes, &changes);
    return changes;
}

/* glibc's struct mallinfo2. */
typedef struct {
    size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
} malloc_info2;

/* A thread that polls the heap and the resident set while a run is watched. */
typedef struct {
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    pid_t pid;
    pid_t thread_id;
    int watching, ending, has_ended, processor;
    malloc_info2 (*mallinfo2)(void);
    int64_t began, due, heap_peak, resident_peak;
} poller;

enum { TICK = 1000000 }; /* a millisecond */

static int64_t nanoseconds_on(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
}

static int64_t nanoseconds(void) { return nanoseconds_on(CLOCK_MONOTONIC); }

/* From Linux 6.12 on, a thread that asks for short time slices runs as soon as it wakes, also on a
 * busy machine. Its share of the processor stays the same. Older kernels ignore the request. */
static void ask_for_short_slices(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attributes = {sizeof attributes, SCHED_OTHER, .nice = getpriority(PRIO_PROCESS, 0), .runtime = TICK / 10};
    if (sched_getscheduler(0) == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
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

static void look(poller *p) {
    int64_t before = nanoseconds_on(CLOCK_THREAD_CPUTIME_ID), value = resident_bytes(), cost, now;
    if (value > p->resident_peak) p->resident_peak = value;
    if (p->mallinfo2) {
        malloc_info2 info = p->mallinfo2();
        value = (int64_t)(info.uordblks + info.hblkhd);
        if (value > p->heap_peak) p->heap_peak = value;
    }
    /* A fragmented heap is slow to read, and a long test needs fewer looks. Time spent waiting for
     * the processor is no cost. */
    cost = nanoseconds_on(CLOCK_THREAD_CPUTIME_ID) - before;
    now = nanoseconds();
    p->due = now + TICK + (cost > TICK ? 50 : 10) * cost + (now - p->began) / 200;
}

static void *poll_until_ended(void *argument) {
    poller *p = argument;
    ask_for_short_slices();
    pthread_mutex_lock(&p->mutex);
    p->thread_id = (pid_t)syscall(SYS_gettid);
    while (!p->ending) {
        int64_t due = p->watching ? p->due : nanoseconds() + TICK;
        struct timespec until = {due / 1000000000, due % 1000000000};
        pthread_cond_timedwait(&p->wake, &p->mutex, &until);
        if (p->watching && nanoseconds() >= p->due) look(p);
    }
    pthread_mutex_unlock(&p->mutex);
    return NULL;
}

static int is_ours(const poller *p) { return p && p->pid == getpid(); /* not in a forked child */ }

static pthread_mutex_t latest_mutex = PTHREAD_MUTEX_INITIALIZER;
static poller *latest;

/* Returns once the kernel no longer counts the thread. Call it with `latest_mutex` locked. */
static void end_thread(poller *p) {
    if (!is_ours(p) || p->has_ended) return;
    pthread_mutex_lock(&p->mutex);
    p->ending = 1;
    pthread_cond_signal(&p->wake);
    pthread_mutex_unlock(&p->mutex);
    pthread_join(p->thread, NULL);
    for (int64_t until = nanoseconds() + 100 * TICK; nanoseconds() < until; sched_yield())
        if (syscall(SYS_tgkill, p->pid, p->thread_id, 0)) break;
    p->has_ended = 1;
}

/* Python warns of a fork in a process with several threads, so ours ends before any fork. */
static void before_fork(void) {
    pthread_mutex_lock(&latest_mutex);
    end_thread(latest);
}

static void after_fork(void) { pthread_mutex_unlock(&latest_mutex); }

static void guard_forks(void) { pthread_atfork(before_fork, after_fork, after_fork); }

/* Without mallinfo2, it polls only the resident set. */
GL_EXPORT poller *gpuleak_poller_start(malloc_info2 (*mallinfo2)(void)) {
    poller *p = calloc(1, sizeof *p);
    pthread_condattr_t clock;
    pthread_attr_t attributes;
    sigset_t all, previous;
    int failed;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!p) return NULL;
    pthread_once(&once, guard_forks);
    p->mallinfo2 = mallinfo2;
    p->pid = getpid();
    p->processor = -1;
    pthread_mutex_init(&p->mutex, NULL);
    pthread_condattr_init(&clock);
    pthread_condattr_setclock(&clock, CLOCK_MONOTONIC);
    pthread_cond_init(&p->wake, &clock);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    sigfillset(&all); /* the test's signals must not land on this thread */
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    failed = pthread_create(&p->thread, &attributes, poll_until_ended, p);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    if (failed) {
        free(p);
        return NULL;
    }
    pthread_mutex_lock(&latest_mutex);
    latest = p;
    pthread_mutex_unlock(&latest_mutex);
    return p;
}

/* A virtual processor can stall for many milliseconds. On the test's own, the poller stalls only
 * when the test does too. */
static void move_to_this_processor(poller *p) {
    int processor = sched_getcpu();
    cpu_set_t only;
    if (processor < 0 || processor == p->processor) return;
    p->processor = processor;
    CPU_ZERO(&only);
    CPU_SET(processor, &only);
    pthread_setaffinity_np(p->thread, sizeof only, &only);
}

/* Starts or stops watching. Either way `peaks` gets the heap's and the resident set's since the
 * last call, or 0 if there was no time to look. Returns 0 if a fork has cut the watch short. */
GL_EXPORT int gpuleak_poller_watch(poller *p, int watching, int64_t *peaks) {
    peaks[0] = peaks[1] = 0;
    if (!is_ours(p)) return 0;
    pthread_mutex_lock(&latest_mutex);
    int is_polling = !p->has_ended;
    if (watching && is_polling) move_to_this_processor(p);
    pthread_mutex_unlock(&latest_mutex);
    pthread_mutex_lock(&p->mutex);
    int64_t now = nanoseconds();
    peaks[0] = p->heap_peak;
    peaks[1] = p->resident_peak;
    if (watching && p->due > now + TICK) pthread_cond_signal(&p->wake);
    if (watching) p->due = now + TICK;
    p->heap_peak = p->resident_peak = 0;
    p->watching = watching;
    p->began = now;
    pthread_mutex_unlock(&p->mutex);
    return is_polling;
}

GL_EXPORT void gpuleak_poller_end(poller *p) {
    if (!is_ours(p)) return;
    pthread_mutex_lock(&latest_mutex);
    end_thread(p);
    if (latest == p) latest = NULL;
    pthread_mutex_unlock(&latest_mutex);
    free(p);
}
