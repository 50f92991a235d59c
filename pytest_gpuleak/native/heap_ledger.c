/* Hooks on malloc, mmap and Python's allocators, which keep one record for each live block.
 * A hook stays valid for ever, since a library may have stored its address. */
#define _GNU_SOURCE
#include "heap.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CALLER __builtin_return_address(0)
#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_RELAXED)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELAXED)

enum { BLOCKS = 1, MAPS };
enum { MOST_PADDING = 32, SMALLEST_PAGE = 4096 };
enum { MALLOC, CALLOC, REALLOC, FREE, POSIX_MEMALIGN, ALIGNED_ALLOC, MEMALIGN, MMAP, MMAP64, MUNMAP,
       NEW, FFI_CALL, HOOKS };

static gl_hook hooks[HOOKS];
static size_t (*size_function)(void *);
static gl_span loader;
static int installed, recording;
uint64_t gpuleak_older_frees[GL_SIZE_CLASSES];

static __thread struct {
    int is_busy; /* in the ledger, or forking: its lock may be held */
    int is_for_python; /* malloc is being called by Python's allocator */
    int was_recorded; /* and has made a record */
    void *caller; /* of operator new, which hides it from malloc */
} here;

#define REAL(index, type) ((type)LOAD(hooks[index].real))

static size_t usable_size(void *block) { return LOAD(size_function)(block); }

/* Returns whether the block had a record. */
static int forget(uint32_t space, void *block) {
    if (!block || here.is_busy || !LOAD(installed)) return 0;
    here.is_busy = 1;
    int was_known = gl_release((gl_key){space, (uintptr_t)block});
    here.is_busy = 0;
    return was_known;
}

static int is_recording(void) { return LOAD(recording) && !here.is_busy; }

static void record(int32_t type, void *block, size_t size, void *caller) {
    int error = errno;
    here.is_busy = 1;
    gl_add((gl_object){.key = {type == GL_MAPPED ? MAPS : BLOCKS, (uintptr_t)block},
                       .owner = (uintptr_t)(here.caller ? here.caller : caller),
                       .type = type,
                       .amount = (int64_t)size});
    here.is_busy = 0;
    errno = error;
}

/* Pointers left over from a block's earlier life would make it seem to hold what it does not. */
static void wipe(void *block, size_t from, size_t size) {
    if (size > GL_SEARCHED_BYTES) size = GL_SEARCHED_BYTES;
    /* A page that was never written takes no memory, and reading it does not change that. */
    for (size_t length; from < size; from += length) {
        char *piece = (char *)block + from;
        length = SMALLEST_PAGE - (uintptr_t)piece % SMALLEST_PAGE;
        if (length > size - from) length = size - from;
        if (piece[0] || memcmp(piece, piece + 1, length - 1)) memset(piece, 0, length);
    }
}

/* The loader allocates a thread's `here` at its first use, so its own calls must not touch that.
 * They come here where the program is not position-independent, as Debian's Python is not: the
 * loader then calls malloc through the program's table. The functions that follow this check are
 * never inlined, or the compiler might look `here` up before it. */
static int is_loader(void *caller) { return (uintptr_t)caller - LOAD(loader.start) < LOAD(loader.size); }

/* The block's first `kept` bytes have their contents already. */
static __attribute__((noinline)) void *note_birth(void *block, size_t asked, size_t kept, void *caller) {
    if (block && gl_counts() && !here.is_busy) gl_count((int64_t)usable_size(block));
    if (block && is_recording()) {
        size_t size = usable_size(block);
        wipe(block, kept, size);
        if (size - asked > MOST_PADDING) size = asked; /* the rest is a size class's spare room */
        record(here.is_for_python ? GL_PYTHON : GL_NATIVE, block, size, caller);
        here.was_recorded = 1;
    }
    here.caller = NULL;
    return block;
}

static void *born(void *block, size_t asked, size_t kept, void *caller) {
    return is_loader(caller) ? block : note_birth(block, asked, kept, caller);
}

/* Steps of 16 bytes. A large block may fill whole pages, with a header of one step. */
size_t gpuleak_size_class(size_t size) {
    enum { STEP = 16, STEPS_IN_A_PAGE = 256, HALF = GL_SIZE_CLASSES / 2 };
    size_t steps = (size + STEP - 1) / STEP;
    return steps < HALF ? steps : HALF + steps / STEPS_IN_A_PAGE % HALF;
}

static __attribute__((noinline)) void dies(void *block) {
    if (block && gl_counts() && !here.is_busy) gl_count(-(int64_t)usable_size(block));
    if (forget(BLOCKS, block) || !block || !is_recording() || here.is_for_python) return;
    __atomic_add_fetch(&gpuleak_older_frees[gpuleak_size_class(usable_size(block))], 1, __ATOMIC_RELAXED);
}

static void *hook_malloc(size_t size) {
    return born(REAL(MALLOC, void *(*)(size_t))(size), size, 0, CALLER);
}

static void *hook_calloc(size_t count, size_t size) {
    return born(REAL(CALLOC, void *(*)(size_t, size_t))(count, size), count * size, SIZE_MAX, CALLER);
}

/* A record goes before its block does, or it could be the record of the block's next owner. */
static void *hook_realloc(void *block, size_t size) {
    size_t kept = block ? usable_size(block) : 0;
    if (!is_loader(CALLER)) dies(block);
    return born(REAL(REALLOC, void *(*)(void *, size_t))(block, size), size, kept, CALLER);
}

static void hook_free(void *block) {
    if (!is_loader(CALLER)) dies(block);
    REAL(FREE, void (*)(void *))(block);
}

static int hook_posix_memalign(void **block, size_t alignment, size_t size) {
    int error = REAL(POSIX_MEMALIGN, int (*)(void **, size_t, size_t))(block, alignment, size);
    if (!error) born(*block, size, 0, CALLER);
    return error;
}

static void *hook_aligned_alloc(size_t alignment, size_t size) {
    return born(REAL(ALIGNED_ALLOC, void *(*)(size_t, size_t))(alignment, size), size, 0, CALLER);
}

static void *hook_memalign(size_t alignment, size_t size) {
    return born(REAL(MEMALIGN, void *(*)(size_t, size_t))(alignment, size), size, 0, CALLER);
}

static void *hook_mmap(void *at, size_t size, int protection, int flags, int file, off_t offset) {
    void *map = REAL(MMAP, void *(*)(void *, size_t, int, int, int, off_t))(at, size, protection, flags, file, offset);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    /* Python's own maps are arenas, whose blocks have records of their own. */
    if (map != MAP_FAILED && is_recording() && !here.is_for_python && protection & PROT_WRITE)
        record(GL_MAPPED, map, (size + page - 1) / page * page, CALLER);
    return map;
}

static int hook_munmap(void *map, size_t size) {
    forget(MAPS, map);
    return REAL(MUNMAP, int (*)(void *, size_t))(map, size);
}

static void *hook_new(size_t size) {
    here.caller = CALLER;
    void *block = REAL(NEW, void *(*)(size_t))(size);
    here.caller = NULL;
    return block;
}

/* ctypes calls a function by its address, past every table. */
static void hook_ffi_call(void *signature, void *function, void *result, void **arguments) {
    for (int index = 0; index < NEW; index++)
        if (function == LOAD(hooks[index].real)) function = hooks[index].hook;
    REAL(FFI_CALL, void (*)(void *, void *, void *, void **))(signature, function, result, arguments);
}

static gl_hook hooks[HOOKS] = {
    {"malloc", hook_malloc, NULL, 1},
    {"calloc", hook_calloc, NULL, 1},
    {"realloc", hook_realloc, NULL, 1},
    {"free", hook_free, NULL, 1},
    {"posix_memalign", hook_posix_memalign, NULL, 1},
    {"aligned_alloc", hook_aligned_alloc, NULL, 1},
    {"memalign", hook_memalign, NULL, 1},
    {"mmap", hook_mmap, NULL, 1},
    {"mmap64", hook_mmap, NULL, 1},
    {"munmap", hook_munmap, NULL, 1},
    {"_Znwm", hook_new, NULL, 0},
    {"ffi_call", hook_ffi_call, NULL, 0},
};

static void before_fork(void) { here.is_busy = 1; }
static void in_parent(void) { here.is_busy = 0; }

static void in_child(void) {
    STORE(recording, 0);
    STORE(installed, 0);
    STORE(gl_is_counting, 0);
    here.is_busy = 0;
}

/* These come after the table's own handlers, so that they surround the time that it is locked. */
static void guard_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

/* Call it again to cover libraries that were loaded since. Returns whether malloc is covered. */
int gl_hook_allocators(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    if (!loader.size) {
        gl_span found = gl_loader();
        STORE(loader.start, found.start);
        STORE(loader.size, found.size);
    }
    for (gl_hook *h = hooks; h < hooks + HOOKS; h++)
        if (!h->real) STORE(h->real, gl_definition(h->name));
    if (!size_function) STORE(size_function, (size_t (*)(void *))gl_definition("malloc_usable_size"));
    return size_function && (gl_redirect(hooks, HOOKS, 1) > 0 || LOAD(installed) || gl_counts());
}

void gl_unhook_allocators(void) {
    if (!LOAD(installed) && !gl_counts()) gl_redirect(hooks, HOOKS, 0);
}

int gpuleak_heap_install(void) {
    if (!gl_hook_allocators()) return 0;
    if (!LOAD(installed)) gpuleak_clear();
    gpuleak_stamp_with(gpuleak_site);
    STORE(installed, 1);
    return 1;
}

void gpuleak_heap_remove(void) {
    STORE(recording, 0);
    STORE(installed, 0);
    gl_unhook_allocators();
    gpuleak_clear();
}

/* Frees are noted for as long as the hooks are installed, and new blocks only while this is on. */
void gpuleak_heap_record(int enabled) { STORE(recording, enabled && LOAD(installed)); }

typedef struct {
    gl_block *out;
    size_t capacity, found;
} listing;

static void list_block(const gl_object *object, uint64_t serial, uint32_t site, void *context) {
    listing *l = context;
    if (l->found < l->capacity)
        l->out[l->found] = (gl_block){object->key.value, (uint64_t)object->amount, serial,
                                      (uint64_t)object->type, site, object->owner};
    l->found++;
}

/* Copies up to `capacity` live blocks; returns how many there are. */
size_t gpuleak_heap_blocks(gl_block *out, size_t capacity) {
    listing l = {out, capacity, 0};
    gl_each(list_block, &l);
    return l.found;
}

/* Python's small objects never reach malloc. This is its PyMemAllocatorEx. */
typedef struct {
    void *context;
    void *(*malloc)(void *, size_t);
    void *(*calloc)(void *, size_t, size_t);
    void *(*realloc)(void *, void *, size_t);
    void (*free)(void *, void *);
} python_allocator;

enum { FIRST_DOMAIN = 1, DOMAINS = 2 }; /* PYMEM_DOMAIN_MEM and _OBJ */
static python_allocator beneath[DOMAINS];
static int is_wrapped[DOMAINS];

static void enter_python(void) {
    here.is_for_python++;
    here.was_recorded = 0;
}

static void *leave_python(void *block, size_t kept, size_t size) {
    if (!--here.is_for_python && block && !here.was_recorded && is_recording()) {
        wipe(block, kept, size);
        record(GL_PYTHON, block, size ? size : 1, NULL);
    }
    return block;
}

/* The context is left as it was, so that a thread which meets a half-made change is not misled. */
#define PYTHON_HOOKS(domain)                                                                       \
    static void *malloc_##domain(void *context, size_t size) {                                     \
        enter_python();                                                                            \
        return leave_python(beneath[domain].malloc(context, size), 0, size);                       \
    }                                                                                              \
    static void *calloc_##domain(void *context, size_t count, size_t size) {                       \
        enter_python();                                                                            \
        return leave_python(beneath[domain].calloc(context, count, size), SIZE_MAX, count * size); \
    }                                                                                              \
    static void *realloc_##domain(void *context, void *block, size_t size) {                       \
        forget(BLOCKS, block);                                                                     \
        enter_python();                                                                            \
        return leave_python(beneath[domain].realloc(context, block, size), block ? size : 0, size); \
    }                                                                                              \
    static void free_##domain(void *context, void *block) {                                        \
        forget(BLOCKS, block);                                                                     \
        here.is_for_python++;                                                                      \
        beneath[domain].free(context, block);                                                      \
        here.is_for_python--;                                                                      \
    }
PYTHON_HOOKS(0)
PYTHON_HOOKS(1)

static const python_allocator ours[DOMAINS] = {
    {NULL, malloc_0, calloc_0, realloc_0, free_0},
    {NULL, malloc_1, calloc_1, realloc_1, free_1},
};

typedef void allocator_access(int domain, python_allocator *);

static int access_allocator(const char *function, int domain, python_allocator *allocator) {
    allocator_access *call = (allocator_access *)dlsym(RTLD_DEFAULT, function);
    if (call) call(FIRST_DOMAIN + domain, allocator);
    return call != NULL;
}

/* This and the next need the GIL. Another tool, such as tracemalloc, may wrap the hooks in its own
 * and later put them back, so they are never wrapped around a chain that may have them already. */
int gpuleak_heap_install_in_python(void) {
    for (int domain = 0; domain < DOMAINS; domain++) {
        python_allocator now, hooked = ours[domain];
        if (!access_allocator("PyMem_GetAllocator", domain, &now)) return 0;
        if (now.free == hooked.free) continue;
        if (is_wrapped[domain] && now.free != beneath[domain].free) return 0;
        beneath[domain] = now;
        hooked.context = now.context;
        is_wrapped[domain] = access_allocator("PyMem_SetAllocator", domain, &hooked);
    }
    return 1;
}

/* Returns whether the hooks were still in place. If not, frees may have been missed. */
int gpuleak_heap_remove_from_python(void) {
    int in_place = 0;
    for (int domain = 0; domain < DOMAINS; domain++) {
        python_allocator now;
        if (access_allocator("PyMem_GetAllocator", domain, &now) && now.free == ours[domain].free) {
            access_allocator("PyMem_SetAllocator", domain, &beneath[domain]);
            is_wrapped[domain] = 0;
            in_place++;
        }
    }
    return in_place == DOMAINS;
}
