/* One pass over Python's objects, for those that refer to any of some addresses. It needs the GIL. */
#define _GNU_SOURCE
#include "heap.h"
#include "heap_python.h"

typedef int visit_function(object *, void *);
typedef int traverse_function(object *, visit_function *, void *);
PYTHON(ssize_t, PyList_Size, (object *));
PYTHON(object *, PyList_GetItem, (object *, ssize_t));
PYTHON(int, PyList_Append, (object *, object *));
PYTHON(object *, PyLong_FromSize_t, (size_t));
PYTHON(int, PyDict_Next, (object *, ssize_t *, object **, object **));
PYTHON(void *, PyType_GetSlot, (object *, int));
PYTHON(unsigned long, PyType_GetFlags, (object *));
PYTHON(int, PyType_IsSubtype, (object *, object *));
PYTHON(int, PyObject_IS_GC, (object *));
PYTHON(int, PyObject_GC_IsTracked, (object *));
PYTHON(void, Py_DecRef, (object *));

enum { TRAVERSE_SLOT = 71, KINDS = 1024, DEEPEST = 6 };
enum { IS_DICT = 1 << 29 };

/* With the GIL, an object begins with its count and its type. A type has its size a little later. */
enum { TYPE_WORD = 1, BASIC_SIZE_WORD = 4 };

typedef struct {
    object *type;
    traverse_function *traverse;
    size_t words; /* of the object itself, that may be pointers */
    unsigned long flags;
    int is_passed_over;
} kind;

typedef struct {
    const gl_ranges *targets;
    object *passed_over, *without_words; /* lists of classes */
    object *found, *outer, *holder;
    int depth, failed;
    kind kinds[KINDS];
} search;

static int is_among(object *type, object *classes) {
    for (ssize_t i = 0; i < PyList_Size(classes); i++)
        if (PyType_IsSubtype(type, PyList_GetItem(classes, i))) return 1;
    return 0;
}

static kind kind_of(search *s, object *item) {
    object *type = ((object **)item)[TYPE_WORD];
    kind *known = &s->kinds[(uintptr_t)type * UINT64_C(0x9E3779B97F4A7C15) >> 54];
    if (known->type != type) {
        size_t words = is_among(type, s->without_words) ? 0 : ((size_t *)type)[BASIC_SIZE_WORD] / sizeof(void *);
        *known = (kind){type, (traverse_function *)PyType_GetSlot(type, TRAVERSE_SLOT), words,
                        PyType_GetFlags(type), is_among(type, s->passed_over)};
    }
    return *known;
}

/* A row is the listed object that leads to the holder, the holder, the address, and what is there. Where only a
 * word of the holder points to it, the holder stands for that too. */
static void report(search *s, uintptr_t address, object *entry) {
    object *number = PyLong_FromSize_t(address), *row[] = {s->outer, s->holder, number, entry};
    for (size_t i = 0; i < 4; i++) s->failed = s->failed || !number || PyList_Append(s->found, row[i]);
    Py_DecRef(number);
}

static int visit(object *part, void *context);

static void look_into(search *s, object *item, kind k) {
    object *key;
    if (k.traverse && PyObject_IS_GC(item)) k.traverse(item, visit, s);
    for (ssize_t at = 0; k.flags & IS_DICT && PyDict_Next(item, &at, &key, NULL);) /* not traversed */
        if (gl_range_of(s->targets, (uintptr_t)key) >= 0) report(s, (uintptr_t)key, key);
    for (size_t word = TYPE_WORD; word < k.words; word++) {
        uintptr_t value = ((uintptr_t *)item)[word];
        if (gl_range_of(s->targets, value) >= 0) report(s, value, s->holder);
    }
}

/* The collector lists no array, and no container of plain data. Their referrers lead to them. */
static int visit(object *part, void *context) {
    search *s = context;
    if (gl_range_of(s->targets, (uintptr_t)part) >= 0) report(s, (uintptr_t)part, part);
    kind k = kind_of(s, part);
    if (k.is_passed_over || s->depth == DEEPEST || PyObject_GC_IsTracked(part)) return 0;
    object *holder = s->holder;
    s->holder = part;
    s->depth++;
    look_into(s, part, k);
    s->depth--;
    s->holder = holder;
    return 0;
}

/* Appends rows to the list `found`. Returns 0 if this Python lacks what it takes. */
GL_EXPORT int gpuleak_referrers(object *objects, const gl_ranges *targets, object *passed_over,
                                object *without_words, object *found) {
    if (!(FIND(PyList_Size) && FIND(PyList_GetItem) && FIND(PyList_Append) && FIND(PyLong_FromSize_t) &&
          FIND(PyDict_Next) && FIND(PyType_GetSlot) && FIND(PyType_GetFlags) && FIND(PyType_IsSubtype) &&
          FIND(PyObject_IS_GC) && FIND(PyObject_GC_IsTracked) && FIND(Py_DecRef)))
        return 0;
    search s = {.targets = targets, .passed_over = passed_over, .without_words = without_words, .found = found};
    for (ssize_t i = 0, count = PyList_Size(objects); i < count && !s.failed; i++) {
        kind k = kind_of(&s, s.outer = s.holder = PyList_GetItem(objects, i));
        if (!k.is_passed_over) look_into(&s, s.holder, k);
    }
    return 1;
}
