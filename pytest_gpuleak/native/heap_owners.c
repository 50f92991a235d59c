/* Finds the row of a snapshot that owns each block of the ledgers: the object that lies in it, or
 * else the first one whose words lead to it. */
#define _GNU_SOURCE
#include "heap_snapshot.h"

#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

enum { WORD = sizeof(uint64_t), COLLECTOR_LINKS = 2 * WORD, LONGEST_HEADER = 4 * WORD };

/* walk.py mirrors this. A handle is a device's address, or any other value that a meter counts.
 * The results have one item for each block, and then one for each handle. */
typedef struct {
    const gl_block *blocks; /* sorted by address, as the handles are */
    size_t block_count;
    const uint64_t *handles;
    size_t handle_count;
    uint32_t *owners;   /* rows; 0 is none */
    uint32_t *pointed_from; /* the block with the word that led here, counted from 1 */
} gl_ownership;

typedef struct {
    size_t block;
    uint64_t entered_at;
} waiting_block;

typedef struct {
    gl_ownership *out;
    waiting_block *waiting; /* each block is put here once at most */
    size_t waiting_count;
    uint64_t *words;
} search;

static int by_address(const void *one, const void *other) {
    uint64_t a = ((const gl_block *)one)->address, b = ((const gl_block *)other)->address;
    return (a > b) - (a < b);
}

GL_EXPORT void gpuleak_sort_blocks(gl_block *blocks, size_t count) { qsort(blocks, count, sizeof *blocks, by_address); }

/* Returns the index of the block that has this address, or -1. */
GL_EXPORT int64_t gpuleak_block_at(const gl_ownership *o, uint64_t address) {
    size_t low = 0, high = o->block_count;
    if (!high || address < o->blocks[0].address) return -1;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (o->blocks[middle].address <= address) low = middle;
        else high = middle;
    }
    return address - o->blocks[low].address < o->blocks[low].size ? (int64_t)low : -1;
}

/* Returns the index of the handle with this value, or -1. */
static int64_t handle_at(const gl_ownership *o, uint64_t value) {
    size_t low = 0, high = o->handle_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (o->handles[middle] < value) low = middle + 1;
        else high = middle;
    }
    return low < o->handle_count && o->handles[low] == value ? (int64_t)low : -1;
}

static void claim_handle(gl_ownership *o, uint64_t value, uint32_t row, uint32_t from) {
    int64_t handle = handle_at(o, value);
    if (handle < 0) return;
    size_t index = o->block_count + (size_t)handle;
    if (!o->owners[index]) o->owners[index] = row;
    if (o->owners[index] == row && !o->pointed_from[index]) o->pointed_from[index] = from;
}

static void claim(search *s, uint64_t value, uint32_t row, uint32_t from, int goes_on) {
    claim_handle(s->out, value, row, from);
    int64_t block = gpuleak_block_at(s->out, value);
    if (block < 0 || s->out->owners[block]) return;
    /* A pointer to a Python object points to its head. Anything else is a hash or a leftover. */
    if (s->out->blocks[block].type == GL_PYTHON && value - s->out->blocks[block].address > 2 * LONGEST_HEADER) return;
    s->out->owners[block] = row;
    s->out->pointed_from[block] = from;
    if (goes_on) s->waiting[s->waiting_count++] = (waiting_block){(size_t)block, value};
}

/* Copies a block's first words, and returns their number. The block may have been freed unseen, so
 * the kernel does the reading: that cannot crash. */
static size_t read_words(const gl_block *block, uint64_t *words) {
    size_t size = block->size < GL_SEARCHED_BYTES ? block->size : GL_SEARCHED_BYTES;
    struct iovec to = {words, size}, from = {(void *)(uintptr_t)block->address, size};
    ssize_t copied = block->type == GL_MAPPED ? 0 : process_vm_readv(getpid(), &to, 1, &from, 1, 0);
    return copied > 0 ? (size_t)copied / WORD : 0;
}

static void claim_from_words(search *s, waiting_block source, uint32_t row, int goes_on) {
    const gl_block *block = &s->out->blocks[source.block];
    size_t count = read_words(block, s->words);
    for (size_t index = 0; index < count; index++) {
        /* The collector's links, just before an object, lead to unrelated objects. */
        uint64_t before_the_object = source.entered_at - (block->address + (uint64_t)index * WORD);
        if (block->type == GL_PYTHON && before_the_object - 1 < COLLECTOR_LINKS) continue;
        if (s->words[index]) claim(s, s->words[index], row, (uint32_t)source.block + 1, goes_on);
    }
}

static void claim_all_waiting(search *s, uint32_t row) {
    while (s->waiting_count) claim_from_words(s, s->waiting[--s->waiting_count], row, 1);
}

/* Gives the blocks that have no owner yet to the rows from `first` up to `end`. `pointers` are
 * further addresses that the `pointer_rows` own. Returns 0 if memory ran out. */
GL_EXPORT int gpuleak_find_owners(gl_ownership *o, const uint64_t *addresses, const uint8_t *owns, uint32_t first,
                                  uint32_t end, const uint32_t *pointer_rows, const uint64_t *pointers, size_t pointer_count) {
    search s = {o, malloc((o->block_count + 1) * sizeof *s.waiting), 0, malloc(GL_SEARCHED_BYTES)};
    int has_room = s.waiting && s.words;
    for (uint32_t row = first; has_room && row < end; row++) {
        int64_t block = gpuleak_block_at(o, addresses[row]);
        if (block >= 0 && !o->owners[block]) o->owners[block] = row;
    }
    size_t pointer = 0; /* they are sorted by row */
    for (uint32_t row = first; has_room && row < end; row++) {
        int64_t block = owns[row] == GL_OWNS_NO_BLOCKS ? -1 : gpuleak_block_at(o, addresses[row]);
        if (block >= 0 && o->owners[block] == row)
            claim_from_words(&s, (waiting_block){(size_t)block, addresses[row]}, row, owns[row] == GL_OWNS_ANY_BLOCKS);
        for (; pointer < pointer_count && pointer_rows[pointer] <= row; pointer++) {
            int64_t target = gpuleak_block_at(o, pointers[pointer]);
            int is_python = target >= 0 && o->blocks[target].type == GL_PYTHON; /* a number keeps no object */
            if (pointer_rows[pointer] == row && !is_python) claim(&s, pointers[pointer], row, 0, 1);
        }
        claim_all_waiting(&s, row);
    }
    free(s.waiting);
    free(s.words);
    return has_room;
}

/* Finds the block that was allocated together with each handle, and so has the handle's line.
 *
 * A library's own record of the handle is certain. It begins with the word `record_class`, and has
 * the handle in word number `handle_word`. Any other block may only have a stale copy of the value.
 * So without a record, the block by which a row led to the handle stands, or else the latest native
 * block that points to it. */
GL_EXPORT int gpuleak_find_makers(gl_ownership *o, uint64_t record_class, size_t handle_word) {
    uint64_t *words = malloc(GL_SEARCHED_BYTES);
    uint32_t *makers = calloc(o->handle_count + 1, sizeof *makers);
    int has_room = words && makers;
    for (size_t index = 0; has_room && o->handle_count && index < o->block_count; index++) {
        const gl_block *block = &o->blocks[index];
        size_t count = block->type == GL_NATIVE ? read_words(block, words) : 0;
        for (size_t word = 0; word < count; word++) {
            int64_t handle = handle_at(o, words[word]);
            if (handle < 0) continue;
            if (record_class && words[0] == record_class && word == handle_word)
                o->pointed_from[o->block_count + (size_t)handle] = (uint32_t)index + 1;
            else if (!makers[handle] || o->blocks[makers[handle] - 1].serial < block->serial)
                makers[handle] = (uint32_t)index + 1;
        }
    }
    for (size_t handle = 0; has_room && handle < o->handle_count; handle++)
        if (!o->pointed_from[o->block_count + handle]) o->pointed_from[o->block_count + handle] = makers[handle];
    free(words);
    free(makers);
    return has_room;
}
