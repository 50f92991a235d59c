/* The host's ledger: which blocks traced runs allocated, on which line, and what points to them.
 * It is built without Python's headers, and finds the few functions that it needs at run time. */
#ifndef GPULEAK_HEAP_H
#define GPULEAK_HEAP_H

#include "ledger.h"

/* heap.py mirrors these. */
enum { GL_NATIVE = 1, GL_PYTHON, GL_MAPPED };
typedef struct {
    uint64_t address, size, serial, type, site, caller;
} gl_block;

/* A function that loaded libraries call, and the one that they are to call instead. */
typedef struct {
    const char *name;
    void *hook;
    void *real; /* NULL: no loaded library has it */
    int may_be_unbound; /* every library that has not called it yet will get `real` */
} gl_hook;

/* The first definition of a function among the loaded libraries. */
void *gl_definition(const char *name);
/* The addresses of the dynamic loader. */
typedef struct {
    uintptr_t start, size;
} gl_span;
gl_span gl_loader(void);
/* Points the loaded libraries' calls at the hooks, or back. Returns how many places it changed. */
size_t gl_redirect(const gl_hook *hooks, size_t count, int to_hooks);

/* The ledger and the level share the hooks, which stay until neither needs them. */
int gl_hook_allocators(void);
void gl_unhook_allocators(void);

/* heap.py mirrors these. A mark is made each time that the peak has risen by enough. */
enum { GL_MARKS = 256 };
typedef struct {
    uint64_t thread, site;
    int64_t gain;
} gl_mark;
typedef struct {
    int64_t peak, count;
    gl_mark marks[GL_MARKS];
} gl_level;

GL_EXPORT extern gl_level gpuleak_level;
GL_EXPORT int gpuleak_level_start(int64_t least_mark);
GL_EXPORT void gpuleak_level_stop(void);
GL_EXPORT void gpuleak_level_cover(void);
GL_EXPORT void gpuleak_level_leave_out(int is_on);
GL_EXPORT void gpuleak_level_write_marks(int descriptor, int number);
extern int gl_is_counting;
static inline int gl_counts(void) { return __atomic_load_n(&gl_is_counting, __ATOMIC_ACQUIRE); }
void gl_count(int64_t bytes);

GL_EXPORT int gpuleak_heap_install(void);
GL_EXPORT void gpuleak_heap_remove(void);
GL_EXPORT int gpuleak_heap_install_in_python(void);
GL_EXPORT int gpuleak_heap_remove_from_python(void);
GL_EXPORT void gpuleak_heap_record(int enabled);
GL_EXPORT size_t gpuleak_heap_blocks(gl_block *out, size_t capacity);
/* Counts, by size class, the native blocks with no record that are freed while new ones are recorded. */
enum { GL_SIZE_CLASSES = 8192 };
GL_EXPORT extern uint64_t gpuleak_older_frees[GL_SIZE_CLASSES];
GL_EXPORT size_t gpuleak_size_class(size_t size);

/* The Python stack that this thread is running, as a number; 0 while no lines are followed. */
GL_EXPORT uint32_t gpuleak_site(void);

/* Sorted ranges of addresses that do not overlap. */
typedef struct {
    const uint64_t *starts, *sizes;
    size_t count;
} gl_ranges;

/* The index of the range that has this address, or -1. */
static inline int64_t gl_range_of(const gl_ranges *ranges, uint64_t address) {
    size_t low = 0, high = ranges->count;
    if (!high || address < ranges->starts[0]) return -1;
    if (address >= ranges->starts[high - 1] + ranges->sizes[high - 1]) return -1;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (ranges->starts[middle] <= address) low = middle;
        else high = middle;
    }
    return address - ranges->starts[low] < ranges->sizes[low] ? (int64_t)low : -1;
}

typedef struct {
    uint64_t source, target, value;
} gl_pointer;

/* So much of a block is zeroed when it is made, and searched for pointers later. */
enum { GL_SEARCHED_BYTES = 256 << 10 };

GL_EXPORT int gpuleak_can_read_memory(void);
GL_EXPORT size_t gpuleak_pointers(const gl_ranges *blocks, const uint8_t *is_searched,
                                  gl_pointer *out, size_t capacity);

#endif
