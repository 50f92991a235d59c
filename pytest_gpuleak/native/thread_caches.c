/* glibc counts the freed chunks in each thread's cache as in use: up to 240 kB of noise for each
 * thread. They are measured where possible. Else filling our own thread's makes it nearly constant.
 *
 * glibc has no interface for that. So the cache is found by experiment in our own thread, and is
 * only ever read, through the kernel, which makes a wrong address an error and not a crash. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <link.h>
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define GL_EXPORT __attribute__((visibility("default")))

enum { BINS = 64, DEEPEST = 32, SMALLEST_CHUNK = 32, CHUNK_STEP = 16, CHUNK_HEADER = 8 };

/* How a cache begins in glibc 2.30 to 2.41: with the number of chunks in each bin. */
typedef struct {
    uint16_t chunks[BINS];
} bin_counts;

/* As getdents64 gives it. */
typedef struct {
    uint64_t inode, offset;
    uint16_t length;
    char type, name[];
} folder_entry;

static intptr_t slot_offset; /* from a thread's anchor to its pointer to its cache */

static size_t chunk_size(size_t bin) { return SMALLEST_CHUNK + CHUNK_STEP * bin; }

GL_EXPORT void gpuleak_thread_cache_fill(int depth) {
    void *volatile chunks[DEEPEST];
    if (depth > DEEPEST) depth = DEEPEST;
    for (size_t bin = 0; bin < BINS; bin++) {
        for (int i = 0; i < depth; i++) chunks[i] = malloc(chunk_size(bin) - CHUNK_HEADER);
        for (int i = 0; i < depth; i++) free(chunks[i]);
    }
}

static int copy(pid_t process, uintptr_t from, void *to, size_t size) {
    struct iovec source = {(void *)from, size}, target = {to, size};
    return from && process_vm_readv(process, &target, 1, &source, 1, 0) == (ssize_t)size;
}

static int read_counts(pid_t process, uintptr_t slot, bin_counts *counts) {
    uintptr_t cache;
    return copy(process, slot, &cache, sizeof cache) && copy(process, cache, counts, sizeof *counts);
}

/* An address that is as far from its thread-local variables in every thread: that of the list of
 * robust mutexes, which glibc registers with the kernel. Thread 0 is the calling one. */
static uintptr_t anchor_of(pid_t thread) {
    void *head = NULL;
    size_t size;
    return syscall(SYS_get_robust_list, thread, &head, &size) ? 0 : (uintptr_t)head;
}

/* Whether a chunk that is freed and taken again comes off the count of the bin for its size. */
static int counts_chunks(uintptr_t slot, size_t request) {
    bin_counts before, after;
    void *volatile chunk = malloc(request);
    size_t size = malloc_usable_size(chunk), bin = (size + CHUNK_HEADER - SMALLEST_CHUNK) / CHUNK_STEP;
    free(chunk);
    if (bin >= BINS || !read_counts(getpid(), slot, &before)) return 0;
    chunk = malloc(size);
    int was_read = read_counts(getpid(), slot, &after);
    free(chunk);
    before.chunks[bin]--;
    return was_read && !memcmp(&before, &after, sizeof after);
}

static int note_libcs_variables(struct dl_phdr_info *library, size_t size, void *found) {
    struct iovec *variables = found;
    (void)size;
    if (!strstr(library->dlpi_name, "/libc.so") || !library->dlpi_tls_data) return 0;
    variables->iov_base = library->dlpi_tls_data;
    for (int i = 0; i < library->dlpi_phnum; i++)
        if (library->dlpi_phdr[i].p_type == PT_TLS) variables->iov_len = library->dlpi_phdr[i].p_memsz;
    return 1;
}

/* Tries each of libc's thread-local variables. Returns whether the caches can be measured. */
GL_EXPORT int gpuleak_thread_caches_find(void) {
    struct iovec variables = {NULL, 0};
    uintptr_t anchor = anchor_of(0);
    if (!anchor || sizeof anchor != 8) return 0;
    dl_iterate_phdr(note_libcs_variables, &variables);
    for (size_t at = 0; at < variables.iov_len; at += sizeof(void *)) {
        uintptr_t slot = (uintptr_t)variables.iov_base + at;
        if (counts_chunks(slot, 1) && counts_chunks(slot, 1000)) {
            slot_offset = (intptr_t)(slot - anchor);
            return 1;
        }
    }
    return 0;
}

/* While a thread starts or ends, its counts can be any bytes. `depth` bounds the error. */
static int64_t cached_by(pid_t process, pid_t thread, int depth) {
    uintptr_t anchor = anchor_of(thread);
    bin_counts counts;
    int64_t bytes = 0;
    if (!anchor || !read_counts(process, anchor + slot_offset, &counts)) return 0;
    for (size_t bin = 0; bin < BINS; bin++) bytes += MIN(counts.chunks[bin], depth) * chunk_size(bin);
    return bytes;
}

/* The bytes in all threads' caches, or -1 if the threads cannot be listed now. It avoids opendir,
 * which would allocate. */
GL_EXPORT int64_t gpuleak_thread_caches_bytes(int depth) {
    _Alignas(folder_entry) char entries[4096];
    pid_t process = getpid();
    int64_t bytes = 0;
    long length;
    int folder = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return -1;
    while ((length = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0) {
        for (long at = 0; at < length; at += ((folder_entry *)(entries + at))->length) {
            pid_t thread = atoi(((folder_entry *)(entries + at))->name);
            if (thread > 0) bytes += cached_by(process, thread, depth);
        }
    }
    close(folder);
    return length < 0 ? -1 : bytes;
}
