/* A trace function that keeps each thread's Python stack as one number, so that an allocation on
 * any thread, with or without the GIL, can be stamped with it. Stacks form a tree of lines. */
#define _GNU_SOURCE
#include "heap.h"
#include "heap_python.h"

#include <pthread.h>
#include <sys/mman.h>

typedef int trace_function(object *, object *frame, int event, object *);
PYTHON(void, PyEval_SetTrace, (trace_function *, object *));
PYTHON(void, PyEval_SetTraceAllThreads, (trace_function *, object *));
PYTHON(int, _PyEval_SetTrace, (void *, trace_function *, object *));
PYTHON(void *, PyInterpreterState_Get, (void));
PYTHON(void *, PyInterpreterState_ThreadHead, (void *));
PYTHON(void *, PyThreadState_Next, (void *));
PYTHON(object *, PyThreadState_GetFrame, (void *));
PYTHON(object *, PyFrame_GetBack, (object *));
PYTHON(object *, PyFrame_GetCode, (object *));
PYTHON(int, PyFrame_GetLineNumber, (object *));
PYTHON(object *, PyObject_GetAttr, (object *, object *));
PYTHON(object *, PyObject_GetAttrString, (object *, const char *));
PYTHON(int, PySequence_Contains, (object *, object *));
PYTHON(void, Py_DecRef, (object *));
PYTHON(void, PyErr_Clear, (void));

enum { CALL = 0, LINE = 2, RETURN = 3 };
enum { FOLLOWS, LEADS_A_REPEAT, LEADS_A_PROGRAM }; /* heap.py mirrors this */
enum { MOST_SITES = 1 << 22, BUCKETS = 1 << 17, FILE_SLOTS = 1 << 13 };

/* heap.py mirrors this. Site 0 is the empty stack, and file 0 is none. */
typedef struct {
    uint32_t caller, file, line, next;
} site;

typedef struct {
    object *files[FILE_SLOTS]; /* each with a reference of ours */
    uint32_t buckets[BUCKETS];
    site sites[MOST_SITES];
} tables;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* there may be no GIL */
static tables *table;
static uint32_t site_count, file_count, epoch, joining_epoch, leading_site;
static object *filename_attribute, *untraceable_method;

static __thread struct {
    uint32_t epoch, site, unrecorded; /* the calls that found the tree full */
    int leads; /* threads with no Python stack of their own are given this one's */
    object *frame;
    uint32_t file; /* that frame's */
} here;

uint32_t gpuleak_site(void) {
    int is_followed = here.epoch && here.epoch == __atomic_load_n(&epoch, __ATOMIC_RELAXED);
    return is_followed ? here.site : __atomic_load_n(&leading_site, __ATOMIC_RELAXED);
}

/* Takes over the reference to a new name. */
static uint32_t file_number(object **name) {
    uint32_t slot = (uint32_t)((uintptr_t)*name * UINT64_C(0x9E3779B97F4A7C15) >> 40);
    for (;; slot++) {
        object **known = &table->files[slot %= FILE_SLOTS];
        if (slot && *known == *name) return slot;
        if (!slot || *known) continue;
        if (file_count > FILE_SLOTS / 2) return 0;
        file_count++;
        *known = *name;
        *name = NULL;
        return slot;
    }
}

/* 0 if the tree is full. */
static uint32_t site_number(uint32_t caller, uint32_t file, uint32_t line) {
    uint64_t mixed = (((uint64_t)caller << 32) + (file << 19) + line) * UINT64_C(0x9E3779B97F4A7C15);
    uint32_t *head = &table->buckets[(mixed >> 40) % BUCKETS];
    for (uint32_t number = *head; number; number = table->sites[number].next) {
        const site *s = &table->sites[number];
        if (s->caller == caller && s->file == file && s->line == line) return number;
    }
    if (site_count == MOST_SITES) return 0;
    table->sites[site_count] = (site){caller, file, line, *head};
    return *head = site_count++;
}

static void move(int event, uint32_t line) {
    uint32_t caller = event == CALL ? here.site : table->sites[here.site].caller, next;
    if (here.unrecorded) {
        here.unrecorded += (uint32_t)((event == CALL) - (event == RETURN));
    } else if (event == RETURN) {
        here.site = caller;
    } else if ((next = site_number(caller, here.file, line))) {
        here.site = next;
    } else {
        here.unrecorded = event == CALL;
    }
    if (here.leads) __atomic_store_n(&leading_site, here.site, __ATOMIC_RELAXED);
}

/* Before Python 3.12, a traced call of a method adds a reference to its object. That makes NumPy's
 * `resize` fail, which only a repeat can afford. */
static int calls_untraceable_method(object *code) {
    object *names = untraceable_method ? PyObject_GetAttrString(code, "co_names") : NULL;
    int calls_it = names && PySequence_Contains(names, untraceable_method) == 1;
    Py_DecRef(names);
    return calls_it;
}

static int is_inside_untraceable_code(void *thread) {
    if (!untraceable_method || !FIND(PyThreadState_GetFrame) || !FIND(PyFrame_GetBack)) return 0;
    int found = 0;
    for (object *frame = PyThreadState_GetFrame(thread), *caller; frame; frame = caller) {
        object *code = PyFrame_GetCode(frame);
        found |= calls_untraceable_method(code);
        caller = PyFrame_GetBack(frame);
        Py_DecRef(code);
        Py_DecRef(frame);
    }
    return found;
}

static int on_event(object *unused, object *frame, int event, object *argument) {
    object *name = NULL;
    (void)unused, (void)argument;
    if (here.epoch != __atomic_load_n(&epoch, __ATOMIC_RELAXED)) { /* this thread outlived the runs */
        PyEval_SetTrace(NULL, NULL);
        return 0;
    }
    if (event != CALL && event != LINE && event != RETURN) return 0;
    if (event == CALL || (event == LINE && frame != here.frame)) {
        object *code = PyFrame_GetCode(frame);
        if (here.leads != LEADS_A_REPEAT && calls_untraceable_method(code)) {
            here.epoch = 0;
            PyEval_SetTrace(NULL, NULL);
        } else if (!(name = PyObject_GetAttr(code, filename_attribute))) {
            PyErr_Clear();
        }
        Py_DecRef(code);
    }
    here.frame = event == RETURN ? NULL : frame;
    uint32_t line = event == RETURN ? 0 : (uint32_t)PyFrame_GetLineNumber(frame);
    pthread_mutex_lock(&mutex);
    if (table && here.epoch == epoch) {
        if (name) here.file = file_number(&name);
        move(event, line);
    }
    pthread_mutex_unlock(&mutex);
    Py_DecRef(name);
    return 0;
}

static void end_epoch(void) {
    __atomic_store_n(&epoch, epoch + 1, __ATOMIC_RELAXED);
    __atomic_store_n(&leading_site, 0, __ATOMIC_RELAXED);
}

static void in_child(void) {
    pthread_mutex_init(&mutex, NULL);
    end_epoch();
}

__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(NULL, NULL, in_child); }

/* All that follows needs the GIL. `attribute` is the string "co_filename", and `method` is "resize"
 * or NULL. The caller keeps both. */
GL_EXPORT tables *gpuleak_sites_open(object *attribute, object *method) {
    if (table || !(FIND(PyEval_SetTrace) && FIND(PyFrame_GetCode) && FIND(PyFrame_GetLineNumber) &&
                   FIND(PyObject_GetAttr) && FIND(PyObject_GetAttrString) && FIND(PySequence_Contains) &&
                   FIND(Py_DecRef) && FIND(PyErr_Clear)))
        return NULL;
    void *pages = mmap(NULL, sizeof *table, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return NULL;
    pthread_mutex_lock(&mutex);
    table = pages, filename_attribute = attribute, untraceable_method = method, site_count = 1, file_count = 0;
    end_epoch();
    pthread_mutex_unlock(&mutex);
    return pages;
}

/* Follows this thread. `token` is what sys.gettrace() will return. */
GL_EXPORT void gpuleak_sites_follow(object *token, int leads) {
    uint32_t now = __atomic_load_n(&epoch, __ATOMIC_RELAXED);
    if (here.epoch != now || leads) {
        /* A new thread's stack goes on from the line that started it. */
        here.site = leads ? 0 : __atomic_load_n(&leading_site, __ATOMIC_RELAXED);
        here.epoch = now, here.leads = leads, here.unrecorded = 0, here.frame = NULL;
    }
    PyEval_SetTrace(on_event, token);
}

static int on_first_event(object *token, object *frame, int event, object *argument) {
    if (__atomic_load_n(&joining_epoch, __ATOMIC_RELAXED) == __atomic_load_n(&epoch, __ATOMIC_RELAXED)) {
        gpuleak_sites_follow(NULL, 0);
        here.site = 0;
    }
    return on_event(token, frame, event, argument);
}

/* Follows the threads that are running already, such as a server's workers. This one is among
 * them, so `gpuleak_sites_follow` comes afterwards. */
GL_EXPORT void gpuleak_sites_follow_all(void) {
    __atomic_store_n(&joining_epoch, epoch, __ATOMIC_RELAXED);
    if (FIND(PyEval_SetTraceAllThreads)) /* since Python 3.12 */
        PyEval_SetTraceAllThreads(on_first_event, NULL);
    else if (FIND(_PyEval_SetTrace) && FIND(PyInterpreterState_Get) && FIND(PyInterpreterState_ThreadHead) && FIND(PyThreadState_Next))
        for (void *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread; thread = PyThreadState_Next(thread))
            if (!is_inside_untraceable_code(thread) && _PyEval_SetTrace(thread, on_first_event, NULL)) PyErr_Clear();
}

GL_EXPORT uint32_t gpuleak_site_count(void) {
    pthread_mutex_lock(&mutex);
    uint32_t count = site_count;
    pthread_mutex_unlock(&mutex);
    return count;
}

/* Stops following, in every thread. The tables stay as they are. */
GL_EXPORT void gpuleak_sites_stop(void) {
    pthread_mutex_lock(&mutex);
    end_epoch();
    pthread_mutex_unlock(&mutex);
}

GL_EXPORT void gpuleak_sites_release_names(void) {
    for (object **name = table->files; name < table->files + FILE_SLOTS; name++) {
        Py_DecRef(*name);
        *name = NULL;
    }
}

GL_EXPORT void gpuleak_sites_close(void) {
    gpuleak_sites_stop();
    gpuleak_sites_release_names();
    pthread_mutex_lock(&mutex);
    munmap(table, sizeof *table);
    table = NULL;
    pthread_mutex_unlock(&mutex);
}
