/* The heap's exact peak in one run, counted in the allocators' hooks. It needs no thread. */
#define _GNU_SOURCE
#include "heap.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

gl_level gpuleak_level;
int gl_is_counting;
static int64_t level, step, marked;
static int64_t in_arenas, malloc_at_start, checked_peak;
static int64_t left_out; /* what our own thread has allocated in a look at a program */
static int64_t (*malloc_in_use)(void);

#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_RELAXED)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELAXED)

enum { LEAST_UNCHECKED_RISE = 256 << 10, CHECKS_AS_IT_DOUBLES = 32 };

/* glibc's struct mallinfo2. */
typedef struct {
    size_t arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost;
} malloc_info2;
static malloc_info2 (*glibc_mallinfo2)(void);

static int64_t glibc_in_use(void) {
    malloc_info2 info = glibc_mallinfo2();
    return (int64_t)(info.uordblks + info.hblkhd);
}

/* A call through a pointer that was stored earlier passes the hooks by. So malloc's own figure
 * replaces the count whenever the count would make a clearly higher peak. */
static int64_t checked(int64_t count) {
    int64_t peak = LOAD(checked_peak);
    if (!malloc_in_use || count - peak < LEAST_UNCHECKED_RISE + peak / CHECKS_AS_IT_DOUBLES) return count;
    count = malloc_in_use() - malloc_at_start + LOAD(in_arenas) - LOAD(left_out);
    STORE(level, count);
    if (count > peak) STORE(checked_peak, count);
    return count;
}

/* ---- For a whole program: the stack at each mark, and leaving our own thread out ---- */

static int marks_descriptor = -1, marks_signal, is_leaving_out;
static ino_t marks_file;
static pthread_t left_out_thread;

void gpuleak_level_write_marks(int descriptor, int number) {
    struct stat file;
    STORE(marks_descriptor, -1);
    if (fstat(descriptor, &file)) return;
    marks_file = file.st_ino, marks_signal = number;
    __atomic_store_n(&marks_descriptor, descriptor, __ATOMIC_RELEASE);
}

/* The signal's handler writes the Python stack. The program may have reused the descriptor. */
static void write_mark(int64_t gain) {
    int descriptor = __atomic_load_n(&marks_descriptor, __ATOMIC_ACQUIRE), error = errno;
    struct stat file;
    sigset_t blocked;
    char line[32];
    if (descriptor >= 0 && !fstat(descriptor, &file) && file.st_ino == marks_file) {
        pthread_sigmask(SIG_BLOCK, NULL, &blocked);
        size_t length = (size_t)snprintf(line, sizeof line, "+%lld\n", (long long)gain);
        if (write(descriptor, line, length) > 0 && !sigismember(&blocked, marks_signal)) raise(marks_signal);
    }
    errno = error;
}

void gpuleak_level_leave_out(int is_on) {
    STORE(left_out_thread, pthread_self());
    STORE(left_out, 0);
    STORE(is_leaving_out, is_on);
}

void gpuleak_level_cover(void) {
    if (gl_counts()) gl_hook_allocators();
}

void gl_count(int64_t bytes) {
    if (LOAD(is_leaving_out) && pthread_equal(pthread_self(), LOAD(left_out_thread))) {
        __atomic_add_fetch(&left_out, bytes, __ATOMIC_RELAXED);
        return;
    }
    int64_t now = __atomic_add_fetch(&level, bytes, __ATOMIC_RELAXED);
    if (bytes <= 0) return;
    now = checked(now);
    int64_t peak = LOAD(gpuleak_level.peak);
    do
        if (now <= peak) return;
    while (!__atomic_compare_exchange_n(&gpuleak_level.peak, &peak, now, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    int64_t last = LOAD(marked);
    if (now - last < step || !__atomic_compare_exchange_n(&marked, &last, now, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        return;
    int64_t index = __atomic_fetch_add(&gpuleak_level.count, 1, __ATOMIC_RELAXED);
    if (index < GL_MARKS) gpuleak_level.marks[index] = (gl_mark){(uint64_t)pthread_self(), gpuleak_site(), now - last};
    write_mark(now - last);
}

static void count_arena(int64_t bytes) {
    __atomic_add_fetch(&in_arenas, bytes, __ATOMIC_RELAXED);
    gl_count(bytes);
}

/* Python's small objects lie in arenas. This is its PyObjectArenaAllocator. */
typedef struct {
    void *context, *(*allocate)(void *, size_t), (*free)(void *, void *, size_t);
} arena_allocator;

static arena_allocator beneath;
static int arenas; /* the first new one does not count: it may hold a single object */

static void *allocate_arena(void *context, size_t size) {
    if (++arenas > 1 && gl_counts()) count_arena((int64_t)size);
    return beneath.allocate(context, size);
}

static void free_arena(void *context, void *arena, size_t size) {
    if (arenas-- > 1 && gl_counts()) count_arena(-(int64_t)size);
    beneath.free(context, arena, size);
}

static void wrap_arenas(int wanted) {
    void (*get)(arena_allocator *) = (void (*)(arena_allocator *))dlsym(RTLD_DEFAULT, "PyObject_GetArenaAllocator");
    void (*set)(arena_allocator *) = (void (*)(arena_allocator *))dlsym(RTLD_DEFAULT, "PyObject_SetArenaAllocator");
    arena_allocator now;
    if (!get || !set) return;
    get(&now);
    if (wanted == (now.free == free_arena)) return;
    if (wanted) beneath = now;
    set(wanted ? &(arena_allocator){now.context, allocate_arena, free_arena} : &beneath);
}

/* Another malloc leaves glibc's figures still, and glibc before 2.33 has none that are wide enough. */
static int is_glibc_counting(void) {
    Dl_info of_malloc, of_mallinfo2;
    *(void **)&glibc_mallinfo2 = gl_definition("mallinfo2");
    return glibc_mallinfo2 && dladdr(gl_definition("malloc"), &of_malloc) &&
           dladdr(*(void **)&glibc_mallinfo2, &of_mallinfo2) && of_malloc.dli_fbase == of_mallinfo2.dli_fbase &&
           strstr(of_malloc.dli_fname, "libc.so");
}

int gpuleak_level_start(int64_t least_mark) {
    static int has_looked;
    if (gl_counts() || !gl_hook_allocators()) return 0;
    gpuleak_level.peak = gpuleak_level.count = level = marked = arenas = 0;
    if (!has_looked && is_glibc_counting()) malloc_in_use = glibc_in_use;
    has_looked = 1;
    in_arenas = checked_peak = 0;
    malloc_at_start = malloc_in_use ? malloc_in_use() : 0;
    step = least_mark;
    wrap_arenas(1);
    __atomic_store_n(&gl_is_counting, 1, __ATOMIC_RELEASE);
    return 1;
}

void gpuleak_level_stop(void) {
    __atomic_store_n(&gl_is_counting, 0, __ATOMIC_RELEASE);
    wrap_arenas(0);
    gl_unhook_allocators();
}
