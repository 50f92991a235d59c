/* One breadth-first walk of Python's heap. It holds the GIL throughout and runs no Python code, so
 * no other thread can change an object meanwhile, or see a reference that the walk has taken. */
#define _GNU_SOURCE
#include "heap_snapshot.h"

#include <stdlib.h>

typedef int visit_function(object *, void *);
typedef int traverse_function(object *, visit_function *, void *);
PYTHON(ssize_t, PyList_Size, (object *));
PYTHON(object *, PyList_GetItem, (object *, ssize_t));
PYTHON(int, PyList_Append, (object *, object *));
PYTHON(object *, PyList_New, (ssize_t));
PYTHON(object *, PyTuple_GetItem, (object *, ssize_t));
PYTHON(int, PyDict_Next, (object *, ssize_t *, object **, object **));
PYTHON(ssize_t, PyDict_Size, (object *));
PYTHON(void, PyDict_Clear, (object *));
PYTHON(object *, PyMapping_Items, (object *));
PYTHON(ssize_t, PySet_Size, (object *));
PYTHON(ssize_t, PyUnicode_GetLength, (object *));
PYTHON(long long, PyLong_AsLongLongAndOverflow, (object *, int *));
PYTHON(object *, PyModule_GetDict, (object *));
PYTHON(ssize_t, PyObject_Hash, (object *));
PYTHON(object *, PyObject_GetAttrString, (object *, const char *));
PYTHON(object *, PyObject_CallFunctionObjArgs, (object *, ...));
PYTHON(int, PyObject_IS_GC, (object *));
PYTHON(void *, PyType_GetSlot, (object *, int));
PYTHON(unsigned long, PyType_GetFlags, (object *));
PYTHON(int, PyType_IsSubtype, (object *, object *));
PYTHON(void *, PyInterpreterState_Get, (void));
PYTHON(int, PyGC_Disable, (void));
PYTHON(int, PyGC_Enable, (void));
PYTHON(void, PyErr_Clear, (void));
PYTHON(void, Py_DecRef, (object *));
static object *PyDict_Type, *PyUnicode_Type, *_Py_NoneStruct;

static int find_python(void) {
    return FIND(PyList_Size) && FIND(PyList_GetItem) && FIND(PyList_Append) && FIND(PyList_New) &&
           FIND(PyTuple_GetItem) && FIND(PyDict_Next) && FIND(PyDict_Size) && FIND(PyDict_Clear) &&
           FIND(PyMapping_Items) && FIND(PySet_Size) && FIND(PyUnicode_GetLength) &&
           FIND(PyLong_AsLongLongAndOverflow) && FIND(PyModule_GetDict) && FIND(PyObject_Hash) &&
           FIND(PyObject_GetAttrString) && FIND(PyObject_CallFunctionObjArgs) && FIND(PyObject_IS_GC) &&
           FIND(PyType_GetSlot) && FIND(PyType_GetFlags) && FIND(PyType_IsSubtype) &&
           FIND(PyInterpreterState_Get) && FIND(PyGC_Disable) && FIND(PyGC_Enable) && FIND(PyErr_Clear) &&
           FIND(Py_DecRef) && FIND(PyDict_Type) && FIND(PyUnicode_Type) && FIND(_Py_NoneStruct);
}

/* The starts of CPython's and NumPy's structures, as they are in every supported version. */
typedef struct { ssize_t references; object *type; ssize_t length; } python_head;
typedef struct { python_head head; const char *name; ssize_t basic_size; } python_type;
typedef struct { ssize_t references; object *type, *referent, *callback; } python_weak_reference;
typedef struct { uintptr_t next, previous; } collector_links; /* just before a tracked object */
typedef struct { ssize_t references; object *type, *scalar_type; char kind; } numpy_dtype;
typedef struct {
    ssize_t references;
    object *type, **data;
    int dimension_count;
    ssize_t *dimensions, *strides;
    object *base;
    numpy_dtype *dtype;
    int flags;
} numpy_array;

enum { TRAVERSE_SLOT = 71, HAS_GC = 1 << 14, IS_TYPE_BIT = 31, NUMPY_OWNS_DATA = 4, LINK_FLAGS = 3 };
enum { ALIGNMENT = 16, DEEPEST = 255, MOST_FIELDS = 64, SMALLEST_ADDRESS = 1 << 20, SMALLEST_SHARED_LEAF = 1024 };
enum { IS_A_LEAF = 1, PREFETCHED_ROWS = 12, OBJECTS_FOR_EACH_TRACKED = 2 };
enum { CLASS_BITS = 14, FIRST_SLOT_BITS = 16, INTERPRETER_BYTES = 32 << 10 };

static const size_t WIDTHS[GL_COLUMNS] = {8, 8, 8, 4, 4, 1, 1, 4, 4, 4, 8, 4, 8, 4};

typedef struct {
    object *type;
    const gl_kind *kind;
    traverse_function *traverse;
    int64_t basic_bytes;
} class_facts;

/* The walk's time goes into cache misses, so a slot has all that a second visit needs. */
typedef struct {
    uint32_t row; /* 0 is empty */
    uint32_t low_bits; /* of the address. Objects are aligned, which leaves room for `IS_A_LEAF`. */
} slot;

typedef struct {
    gl_snapshot *out;
    slot *slots; /* a hash table of rows, by address */
    int slot_bits;
    class_facts classes[1 << CLASS_BITS];
    size_t next_row;    /* the first that is still to be opened */
    uint32_t parent;    /* the row that is being opened */
    uint64_t fields;    /* the references of that row so far */
    int parent_is_a_record;
    gl_column caches;   /* the rows that wait for the caches' turn */
    int opens_caches, has_failed;
} walk;

#define COLUMN(w, index, type) ((type *)(w)->out->columns[index].items)
#define ROWS(w) ((w)->out->columns[GL_ADDRESSES].count)
#define PUSH(w, index, type, value) (*(type *)room_in(w, &(w)->out->columns[index], WIDTHS[index]) = (type)(value))
#define HEAD(item) ((python_head *)(item))

static uint64_t mixed(uint64_t value) {
    value *= UINT64_C(0x9E3779B97F4A7C15);
    return value ^ value >> 29;
}

/* Returns where to write one more item. When memory runs out, that is a scratch word. */
static void *room_in(walk *w, gl_column *column, size_t width) {
    static uint64_t scratch;
    if (column->count == column->capacity) {
        size_t capacity = column->capacity ? 2 * column->capacity : 1024;
        void *items = w->has_failed ? NULL : realloc(column->items, capacity * width);
        if (!items) {
            w->has_failed = 1;
            return &scratch;
        }
        column->items = items;
        column->capacity = capacity;
    }
    return (char *)column->items + width * column->count++;
}

/* Neighbours in memory get neighbouring slots. */
static slot *slot_of(const walk *w, uint64_t address) {
    const uint64_t *addresses = COLUMN(w, GL_ADDRESSES, uint64_t);
    size_t mask = ((size_t)1 << w->slot_bits) - 1;
    for (size_t index = mixed(address >> 9) + (address >> 5 & 15);; index++) {
        slot *found = &w->slots[index & mask];
        if (!found->row) return found;
        if ((found->low_bits & ~(uint32_t)IS_A_LEAF) == (uint32_t)address && addresses[found->row] == address) return found;
    }
}

static void resize_slots(walk *w, int bits) {
    slot *old = w->slots, *slots = calloc((size_t)1 << bits, sizeof *slots);
    if (!slots) {
        w->has_failed = 1;
        return;
    }
    free(old);
    w->slots = slots;
    w->slot_bits = bits;
    const uint64_t *addresses = COLUMN(w, GL_ADDRESSES, uint64_t);
    for (uint32_t row = 1; row < ROWS(w); row++) *slot_of(w, addresses[row]) = (slot){row, (uint32_t)addresses[row]};
}

static class_facts facts_of(walk *w, object *item) {
    object *type = HEAD(item)->type;
    class_facts *known = &w->classes[mixed((uintptr_t)type) >> (64 - CLASS_BITS)];
    if (known->type != type) {
        const gl_kind *kind = w->out->kinds;
        while (kind + 1 < w->out->kinds + w->out->kind_count && !PyType_IsSubtype(type, kind->class)) kind++;
        int has_gc = (PyType_GetFlags(type) & HAS_GC) != 0;
        traverse_function *traverse = has_gc ? (traverse_function *)PyType_GetSlot(type, TRAVERSE_SLOT) : NULL;
        int64_t bytes = ((python_type *)type)->basic_size + (has_gc ? (ssize_t)sizeof(collector_links) : 0);
        *known = (class_facts){type, kind, traverse, bytes};
    }
    return *known;
}

static void add_row(walk *w, object *item, uint64_t place) {
    uint8_t depth = w->parent ? COLUMN(w, GL_DEPTHS, uint8_t)[w->parent] : 0;
    PUSH(w, GL_ADDRESSES, uint64_t, (uintptr_t)item);
    PUSH(w, GL_PLACES, uint64_t, place);
    PUSH(w, GL_SIZES, int64_t, 0);
    PUSH(w, GL_PARENTS, uint32_t, w->parent);
    PUSH(w, GL_LENGTHS, uint32_t, 0);
    PUSH(w, GL_DEPTHS, uint8_t, depth < DEEPEST ? depth + 1 : depth);
    PUSH(w, GL_OWNS, uint8_t, GL_OWNS_NO_BLOCKS);
}

/* Nobody asks what else refers to a small string or a number, and most references are to those. */
static int is_a_leaf(walk *w, object *item) {
    switch (facts_of(w, item).kind->form) {
    case GL_TEXT: return PyUnicode_GetLength(item) < SMALLEST_SHARED_LEAF;
    case GL_BYTES: return HEAD(item)->length < SMALLEST_SHARED_LEAF;
    case GL_NUMBER: case GL_OPAQUE: case GL_MODULE: return 1;
    default: return 0;
    }
}

static void note_second_reference(walk *w, object *item, slot *known) {
    if (known->low_bits & IS_A_LEAF || !w->parent) return;
    if (is_a_leaf(w, item)) {
        known->low_bits |= IS_A_LEAF;
    } else if (item != HEAD(COLUMN(w, GL_ADDRESSES, uintptr_t)[w->parent])->type &&
               COLUMN(w, GL_PARENTS, uint32_t)[known->row] != w->parent) {
        PUSH(w, GL_REFERRERS, uint32_t, w->parent);
        PUSH(w, GL_REFERRED, uint32_t, known->row);
    }
}

/* `field` tells this reference from the parent's others in every snapshot; 0 if nothing does. */
static void reach(walk *w, object *item, uint64_t field) {
    if (!item || w->has_failed) return;
    slot *known = slot_of(w, (uintptr_t)item);
    if (!known->row) {
        uint64_t place = field ? mixed(COLUMN(w, GL_PLACES, uint64_t)[w->parent] + field) : (uintptr_t)item;
        *known = (slot){(uint32_t)ROWS(w), (uint32_t)(uintptr_t)item};
        add_row(w, item, place);
        if (!w->has_failed && 3 * ROWS(w) / 2 >> w->slot_bits) resize_slots(w, w->slot_bits + 1);
    } else {
        note_second_reference(w, item, known);
    }
}

static void reach_by_key(walk *w, object *key, object *value) {
    reach(w, value, HEAD(key)->type == PyUnicode_Type ? (uint64_t)PyObject_Hash(key) : 0);
}

static int visit(object *item, void *context) {
    walk *w = context;
    w->fields++;
    reach(w, item, w->parent_is_a_record && w->fields <= MOST_FIELDS ? w->fields : 0);
    return 0;
}

static int64_t read_size(const gl_kind *kind, object *item) {
    int overflow;
    object *number = PyObject_CallFunctionObjArgs(kind->reader, item, NULL);
    int64_t size = number ? PyLong_AsLongLongAndOverflow(number, &overflow) : 0;
    if (!number) PyErr_Clear(); /* a closed stream */
    Py_DecRef(number);
    return size;
}

static void open_numpy_array(walk *w, const numpy_array *array) {
    reach(w, array->base, 1);
    if (array->dtype->kind != 'O' || !(array->flags & NUMPY_OWNS_DATA)) return;
    ssize_t count = 1;
    for (int axis = 0; axis < array->dimension_count; axis++) count *= array->dimensions[axis];
    for (ssize_t index = 0; index < count; index++) reach(w, array->data[index], 0);
}

/* A weak table drops an entry when its referent dies: by a callback, or as a class leaves its bases. */
static void note_weak_reference(walk *w, uint32_t row, const python_weak_reference *reference) {
    if (!reference->referent || reference->referent == _Py_NoneStruct) return;
    if (!reference->callback && !(PyType_GetFlags(HEAD(reference->referent)->type) >> IS_TYPE_BIT & 1)) return;
    PUSH(w, GL_WEAK_ROWS, uint32_t, row);
    PUSH(w, GL_WEAK_REFERENTS, uint64_t, (uintptr_t)reference->referent);
}

static void note_number(walk *w, uint32_t row, object *item) {
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(item, &overflow);
    if (value < SMALLEST_ADDRESS) return;
    PUSH(w, GL_POINTER_ROWS, uint32_t, row);
    PUSH(w, GL_POINTERS, uint64_t, value);
}

/* Measures a row's object, and reaches all that it refers to. Spare capacity does not count, so a
 * container's size rises with each entry, and not in leaps. */
static void open_row(walk *w, uint32_t row) {
    object *item = (object *)COLUMN(w, GL_ADDRESSES, uintptr_t)[row], *key, *value;
    class_facts facts = facts_of(w, item);
    const gl_kind *kind = facts.kind;
    int64_t length = 0, bytes = facts.basic_bytes;
    w->parent = row;
    w->fields = 0;
    w->parent_is_a_record = (kind->form == GL_RECORD || kind->form == GL_TUPLE) && !kind->limit_offset;
    switch (kind->form) {
    case GL_TUPLE: case GL_SEQUENCE: case GL_BYTES: length = HEAD(item)->length; break;
    case GL_SET: length = PySet_Size(item); break;
    case GL_TEXT: length = PyUnicode_GetLength(item); break;
    case GL_STREAM: length = read_size(kind, item); break;
    case GL_NUMBER: note_number(w, row, item); break;
    case GL_WEAK_REFERENCE: note_weak_reference(w, row, (python_weak_reference *)item); break;
    case GL_MODULE: reach(w, PyModule_GetDict(item), 1); break;
    case GL_BUFFER:
        length = HEAD(item)->length;
        bytes += length * read_size(kind, item);
        break;
    case GL_NUMPY_ARRAY:
        bytes = read_size(kind, item);
        open_numpy_array(w, (numpy_array *)item);
        break;
    case GL_DICT:
        length = PyDict_Size(item);
        for (ssize_t at = 0; PyDict_Next(item, &at, &key, &value);) {
            reach(w, key, 0);
            reach_by_key(w, key, value);
        }
        break;
    }
    /* Traversing a module can corrupt it, as it does `_asyncio` in Python 3.12.3. */
    int is_done = kind->form == GL_MODULE || kind->form == GL_OPAQUE || kind->form == GL_STREAM || facts.type == PyDict_Type;
    if (!is_done && facts.traverse && PyObject_IS_GC(item)) facts.traverse(item, visit, w);
    if (kind->is_handed_back) {
        PUSH(w, GL_HANDED_BACK_ROWS, uint32_t, row);
        w->has_failed |= PyList_Append(w->out->handed_back, item) != 0;
    }
    if (w->has_failed) return;
    bytes += length * kind->entry_bytes;
    /* Rounding would hide every other entry of a list. */
    if (kind->form != GL_SEQUENCE) bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    COLUMN(w, GL_SIZES, int64_t)[row] = bytes;
    COLUMN(w, GL_LENGTHS, uint32_t)[row] = (uint32_t)length;
    COLUMN(w, GL_OWNS, uint8_t)[row] = (uint8_t)kind->owns;
}

static int is_cache_with_a_limit(walk *w, object *item) {
    int64_t offset = facts_of(w, item).kind->limit_offset;
    return offset == GL_ALWAYS_LIMITED || (offset != GL_NO_LIMIT && *(ssize_t *)((char *)item + offset) > 0);
}

static void open_all_reached(walk *w) {
    for (; w->next_row < ROWS(w) && !w->has_failed; w->next_row++) {
        object *item = (object *)COLUMN(w, GL_ADDRESSES, uintptr_t)[w->next_row];
        if (w->next_row + PREFETCHED_ROWS < ROWS(w))
            __builtin_prefetch((void *)COLUMN(w, GL_ADDRESSES, uintptr_t)[w->next_row + PREFETCHED_ROWS]);
        if (w->opens_caches || !is_cache_with_a_limit(w, item)) open_row(w, (uint32_t)w->next_row);
        else *(uint32_t *)room_in(w, &w->caches, sizeof(uint32_t)) = (uint32_t)w->next_row;
    }
}

/* Returns a new list of a running frame's (name, value) pairs. Before Python 3.13, asking leaves a
 * copy on the frame that would keep the values alive. Only a debugger needs that copy. */
static object *variables_of(object *frame) {
    object *table = PyObject_GetAttrString(frame, "f_locals"), *tracer = PyObject_GetAttrString(frame, "f_trace");
    object *pairs = table ? PyMapping_Items(table) : NULL;
    if (pairs && HEAD(table)->type == PyDict_Type && HEAD(table)->references == 2 && tracer == _Py_NoneStruct)
        PyDict_Clear(table);
    PyErr_Clear();
    Py_DecRef(table);
    Py_DecRef(tracer);
    return pairs ? pairs : PyList_New(0);
}

static void open_frame(walk *w, uint32_t row, object *pairs) {
    w->parent = row;
    for (ssize_t index = 0; index < PyList_Size(pairs); index++) {
        object *pair = PyList_GetItem(pairs, index);
        reach_by_key(w, PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1));
    }
}

static void reach_root(walk *w, object *root) {
    w->parent = 0;
    reach(w, root, 0);
}

/* The frames have the first rows, in their own order, and the other reserved roots follow. */
static void open_group(walk *w, object *roots, object *variables, size_t reserved_rows) {
    for (ssize_t index = 0; index < PyList_Size(roots) && !w->has_failed; index++) {
        object *root = PyList_GetItem(roots, index);
        uint32_t row = slot_of(w, (uintptr_t)root)->row;
        if (!row) reach_root(w, root);
        else if (row <= (size_t)PyList_Size(variables)) open_frame(w, row, PyList_GetItem(variables, row - 1));
        else if (row < reserved_rows && !COLUMN(w, GL_SIZES, int64_t)[row]) open_row(w, row);
    }
}

static void open_caches(walk *w) {
    w->opens_caches = 1;
    for (size_t index = 0; index < w->caches.count && !w->has_failed; index++)
        open_row(w, ((uint32_t *)w->caches.items)[index]);
}

/* The oldest first, so that a container that only native code holds comes before its entries. */
static void reach_unnamed(walk *w, object *item) {
    if (slot_of(w, (uintptr_t)item)->row) return;
    reach_root(w, item);
    open_all_reached(w);
}

static collector_links *following(const collector_links *links) {
    return (collector_links *)(links->next & ~(uintptr_t)LINK_FLAGS);
}

/* Python lists no frozen object, and thawing cannot be undone. But they form one ring, whose only
 * member that is no object lies in the interpreter's own state. */
static void reach_frozen(walk *w, object *member) {
    collector_links *start = (collector_links *)member - 1, *links = start, *head = NULL;
    uintptr_t interpreter = (uintptr_t)PyInterpreterState_Get();
    do {
        if ((uintptr_t)links - interpreter < INTERPRETER_BYTES) head = links;
    } while (!head && (links = following(links)) && links != start);
    for (links = head ? following(head) : NULL; links != head && !w->has_failed; links = following(links))
        reach_unnamed(w, (object *)(links + 1));
}

static void walk_heap(walk *w, object *variables, object *tracked) {
    gl_snapshot *s = w->out;
    add_row(w, NULL, 0);
    int bits = FIRST_SLOT_BITS;
    while (2 * OBJECTS_FOR_EACH_TRACKED * PyList_Size(tracked) >> bits) bits++;
    resize_slots(w, bits);
    for (ssize_t index = 0; index < PyList_Size(s->frames); index++) reach_root(w, PyList_GetItem(s->frames, index));
    for (ssize_t index = 0; index < PyList_Size(s->reserved); index++) reach_root(w, PyList_GetItem(s->reserved, index));
    size_t reserved_rows = w->next_row = ROWS(w);
    for (ssize_t index = 0; index < PyList_Size(s->groups) && !w->has_failed; index++) {
        object *roots = PyList_GetItem(s->groups, index);
        if (roots == _Py_NoneStruct) open_caches(w);
        else open_group(w, roots, variables, reserved_rows);
        open_all_reached(w);
    }
    s->first_unnamed_row = ROWS(w);
    if (s->frozen != _Py_NoneStruct && !w->has_failed) reach_frozen(w, s->frozen);
    for (ssize_t index = 0; index < PyList_Size(tracked) && !w->has_failed; index++)
        if (PyList_GetItem(tracked, index) != s->handed_back) reach_unnamed(w, PyList_GetItem(tracked, index));
}

/* Returns whether it succeeded. Either way the caller frees the columns. */
int gpuleak_snapshot(gl_snapshot *s) {
    walk *w = find_python() ? calloc(1, sizeof *w) : NULL;
    if (!w) return 0;
    w->out = s;
    /* Reading a frame's variables may run a finalizer, and listing objects an audit hook. Both come
     * before the walk, which needs everything to hold still. */
    object *variables = PyList_New(0);
    w->has_failed = !variables;
    for (ssize_t index = 0; index < PyList_Size(s->frames) && !w->has_failed; index++) {
        object *pairs = variables_of(PyList_GetItem(s->frames, index));
        w->has_failed = !pairs || PyList_Append(variables, pairs);
        Py_DecRef(pairs);
    }
    int was_collecting = PyGC_Disable();
    object *tracked = w->has_failed ? NULL : PyObject_CallFunctionObjArgs(s->list_tracked, NULL);
    if (tracked) walk_heap(w, variables, tracked);
    int has_succeeded = tracked && !w->has_failed;
    PyErr_Clear();
    Py_DecRef(tracked);
    if (was_collecting) PyGC_Enable();
    Py_DecRef(variables);
    free(w->caches.items);
    free(w->slots);
    free(w);
    return has_succeeded;
}

void gpuleak_column_free(gl_column *column) {
    free(column->items);
    *column = (gl_column){0};
}

/* Adds each row's amount to its parent's, so that a row has all that it retains. */
void gpuleak_sum_up(const uint32_t *parents, int64_t *amounts, size_t rows) {
    while (rows-- > 1) amounts[parents[rows]] += amounts[rows];
}

/* Gives each row that has no label the one of its parent. */
void gpuleak_hand_down(const uint32_t *parents, uint32_t *labels, size_t rows) {
    for (size_t row = 1; row < rows; row++)
        if (!labels[row]) labels[row] = labels[parents[row]];
}
