/* Finds the words in blocks that point into other blocks. */
#define _GNU_SOURCE
#include "heap.h"

#include <sys/uio.h>
#include <unistd.h>

enum { PAGE = 4096, WORD = sizeof(uint64_t) };

/* A block may have been freed unseen, so the kernel does the reading: that cannot crash. */
static int copy_page(uint64_t address, uint64_t *words) {
    struct iovec to = {words, PAGE}, from = {(void *)(uintptr_t)address, PAGE};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == PAGE;
}

int gpuleak_can_read_memory(void) {
    uint64_t words[PAGE / WORD];
    return copy_page((uintptr_t)words & ~(uint64_t)(PAGE - 1), words);
}

/* Copies up to `capacity` pointers, in the order of their blocks; returns how many there are. */
size_t gpuleak_pointers(const gl_ranges *blocks, const uint8_t *is_searched, gl_pointer *out, size_t capacity) {
    uint64_t words[PAGE / WORD], copied = 1;
    size_t found = 0;
    int is_readable = 0;
    for (size_t source = 0; source < blocks->count; source++) {
        uint64_t size = blocks->sizes[source] < GL_SEARCHED_BYTES ? blocks->sizes[source] : GL_SEARCHED_BYTES;
        uint64_t at = (blocks->starts[source] + WORD - 1) / WORD * WORD, end = blocks->starts[source] + size;
        for (int64_t last = -1; is_searched[source] && at + WORD <= end; at += WORD) {
            if (at / PAGE * PAGE != copied) is_readable = copy_page(copied = at / PAGE * PAGE, words);
            if (!is_readable) break;
            uint64_t value = words[at % PAGE / WORD];
            int64_t target = gl_range_of(blocks, value);
            if (target < 0 || target == (int64_t)source || value == (uint64_t)last) continue;
            if (found < capacity) out[found] = (gl_pointer){source, (uint64_t)target, value};
            found++;
            last = (int64_t)value;
        }
    }
    return found;
}
