/* A snapshot of Python's heap: one row for each object. walk.py mirrors these declarations. */
#ifndef GPULEAK_HEAP_SNAPSHOT_H
#define GPULEAK_HEAP_SNAPSHOT_H

#include "heap.h"
#include "heap_python.h"

/* How the objects of a class are measured and opened. heap/kinds.py explains each. */
enum { GL_RECORD, GL_TUPLE, GL_SEQUENCE, GL_DICT, GL_SET, GL_BYTES, GL_TEXT, GL_NUMBER, GL_BUFFER,
       GL_STREAM, GL_NUMPY_ARRAY, GL_WEAK_REFERENCE, GL_MODULE, GL_OPAQUE };

/* Which native blocks an object can own. */
enum { GL_OWNS_NO_BLOCKS, GL_OWNS_STORAGE, GL_OWNS_ANY_BLOCKS };

enum { GL_NO_LIMIT = 0, GL_ALWAYS_LIMITED = -1 };

typedef struct {
    object *class;
    object *reader; /* a function written in C that gives a size, or None */
    int64_t form, entry_bytes, owns;
    int64_t limit_offset; /* of the word that holds a cache's limit, or one of the two values above */
    int64_t is_handed_back;
} gl_kind;

typedef struct {
    void *items;
    size_t count, capacity;
} gl_column;

/* Row 0 stands above all roots. A row's parent always comes before it. */
enum { GL_ADDRESSES, GL_PLACES, GL_SIZES, GL_PARENTS, GL_LENGTHS, GL_DEPTHS, GL_OWNS,
       GL_REFERRERS, GL_REFERRED, /* the references that are not in the tree */
       GL_POINTER_ROWS, GL_POINTERS, /* integers that may be addresses */
       GL_WEAK_ROWS, GL_WEAK_REFERENTS, GL_HANDED_BACK_ROWS, GL_COLUMNS };

typedef struct {
    const gl_kind *kinds; /* the first whose class matches applies; the last is for `object` */
    size_t kind_count;
    object *reserved; /* a list of the roots that no other root may lead into */
    object *groups;   /* a list of lists of roots, in order; None is the turn of the caches */
    object *frames;   /* a list of the running frames among the roots */
    object *list_tracked; /* gc.get_objects */
    object *frozen;       /* one frozen object, or None */
    object *handed_back;  /* a list that gets the objects which Python has to measure */
    size_t first_unnamed_row; /* from here on, no root leads to the rows */
    gl_column columns[GL_COLUMNS];
} gl_snapshot;

GL_EXPORT int gpuleak_snapshot(gl_snapshot *snapshot);
GL_EXPORT void gpuleak_column_free(gl_column *column);
GL_EXPORT void gpuleak_sum_up(const uint32_t *parents, int64_t *amounts, size_t rows);
GL_EXPORT void gpuleak_hand_down(const uint32_t *parents, uint32_t *labels, size_t rows);

#endif
