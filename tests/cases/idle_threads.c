/* Starts threads that never end. The dynamic loader allocates 3,000 bytes for each. */

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

static __thread volatile char scratch[3000];
static sem_t started;

static void *idle(void *unused) {
    scratch[0] = 1;
    sem_post(&started);
    for (;;) pause();
    return unused;
}

int start_idle_threads(int count) {
    pthread_t thread;
    sem_init(&started, 0, 0);
    for (int n = 0; n < count; n++) {
        if (pthread_create(&thread, NULL, idle, NULL)) return n;
        sem_wait(&started);
    }
    return count;
}
