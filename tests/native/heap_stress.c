/* The host's ledger, installed and removed while threads allocate, free and fork. */
#define _GNU_SOURCE
#include "heap.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, ROUNDS = 30, KEPT = 50, MARK = 7001, MOST = 1 << 16 };
static int stop;
static gl_block blocks[MOST];

static void *churn(void *unused) {
    for (size_t size = 1; !__atomic_load_n(&stop, __ATOMIC_RELAXED); size = size % 4000 + 17) {
        void *volatile block = malloc(size), *aligned;
        block = realloc(block, size + 100);
        free(block);
        free(block = calloc(size, 1));
        if (!posix_memalign(&aligned, 64, size)) free(aligned);
        munmap(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size);
    }
    return unused;
}

static size_t marked(void) {
    size_t count = gpuleak_heap_blocks(blocks, MOST), found = 0;
    for (size_t i = 0; i < count && i < MOST; i++)
        found += blocks[i].type == GL_NATIVE && blocks[i].size - MARK < 32;
    return found;
}

static void forks(void) {
    int status;
    pid_t child = fork();
    if (!child) _exit(0);
    assert(waitpid(child, &status, 0) == child && !status);
}

/* The first block points into the second. The third is no longer mapped. */
static void finds_pointers(void) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE), *words = mmap(NULL, 3 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint64_t start = (uintptr_t)words, starts[] = {start, start + page, start + 2 * page}, sizes[] = {page, 64, page};
    gl_pointer found[2];
    munmap((char *)words + 2 * page, page);
    words[5] = starts[1] + 8, words[6] = starts[1] + 64;
    assert(gpuleak_pointers(&(gl_ranges){starts, sizes, 3}, (uint8_t[]){1, 1, 1}, found, 2) == 1);
    assert(found[0].source == 0 && found[0].target == 1);
}

int main(void) {
    pthread_t threads[THREADS];
    void *volatile kept[KEPT];
    finds_pointers();
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, churn, NULL);
    for (int round = 0; round < ROUNDS; round++) {
        assert(gpuleak_heap_install());
        gpuleak_heap_record(1);
        for (int i = 0; i < KEPT; i++) kept[i] = malloc(MARK);
        forks();
        gpuleak_heap_record(0);
        assert(marked() == KEPT);
        for (int i = 0; i < KEPT; i++) free(kept[i]);
        assert(marked() == 0);
        gpuleak_heap_remove();
    }
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    return 0;
}
