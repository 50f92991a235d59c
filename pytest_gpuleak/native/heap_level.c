/* The heap's exact peak in one run, counted in the allocators' hooks. It needs no thread. */
#define _GNU_SOURCE
#include "heap.h"

#include <dlfcn.h>
#include <pthread.h>

gl_level gpuleak_level;
int gl_is_counting;
static int64_t level, step, marked;

void gl_count(int64_t bytes) {
    int64_t now = __atomic_add_fetch(&level, bytes, __ATOMIC_RELAXED);
    int64_t peak = __atomic_load_n(&gpuleak_level.peak, __ATOMIC_RELAXED);
    do
        if (now <= peak) return;
    while (!__atomic_compare_exchange_n(&gpuleak_level.peak, &peak, now, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    int64_t last = __atomic_load_n(&marked, __ATOMIC_RELAXED);
    if (now - last < step || !__atomic_compare_exchange_n(&marked, &last, now, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        return;
    int64_t index = __atomic_fetch_add(&gpuleak_level.count, 1, __ATOMIC_RELAXED);
    if (index < GL_MARKS) gpuleak_level.marks[index] = (gl_mark){(uint64_t)pthread_self(), gpuleak_site(), now - last};
}

/* Python's small objects lie in arenas. This is its PyObjectArenaAllocator. */
typedef struct {
    void *context, *(*allocate)(void *, size_t), (*free)(void *, void *, size_t);
} arena_allocator;

static arena_allocator beneath;
static int arenas; /* the first new one does not count: it may hold a single object */

static void *allocate_arena(void *context, size_t size) {
    if (++arenas > 1 && gl_counts()) gl_count((int64_t)size);
    return beneath.allocate(context, size);
}

static void free_arena(void *context, void *arena, size_t size) {
    if (arenas-- > 1 && gl_counts()) gl_count(-(int64_t)size);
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

int gpuleak_level_start(int64_t least_mark) {
    if (gl_counts() || !gl_hook_allocators()) return 0;
    gpuleak_level.peak = gpuleak_level.count = level = marked = arenas = 0;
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
