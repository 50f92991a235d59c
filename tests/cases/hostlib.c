#include <pthread.h>
#include <stdlib.h>
#include <string.h>

void *lose_block(size_t size) { return memset(malloc(size), 1, size); }

static void *work(void *size) { return lose_block((size_t)size); }

void lose_block_on_thread(size_t size) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, (void *)size);
    pthread_join(thread, NULL);
}
