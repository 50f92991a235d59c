#define _GNU_SOURCE
#include "ledger.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __GLIBC__
#include <execinfo.h>
#endif

typedef struct entry {
    struct entry *next;
    struct entry *parent;
    gl_object object;
    uint64_t serial;
    uint32_t references; /* the application's */
    uint32_t children;
    uint32_t site;
    void **frames;
} entry;

enum { FIRST_BUCKETS = 4096, SLAB_ENTRIES = 1 << 16 };

/* Entries never come from malloc, so that the heap meters do not see the ledger grow. */
typedef struct slab {
    struct slab *earlier;
    size_t used;
    entry entries[SLAB_ENTRIES];
} slab;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static entry *first_buckets[FIRST_BUCKETS];
static entry **buckets = first_buckets;
static size_t bucket_count = FIRST_BUCKETS, entry_count;
static int64_t totals[GL_DEVICES][GL_TYPES], peaks[GL_DEVICES][GL_TYPES];
static uint64_t devices_seen;
static int tracing;
static uint32_t (*stamp)(void);
static slab first_slab, *latest_slab = &first_slab;
static entry *spare_entries;

uint64_t gpuleak_serial;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

/* A child forked while another thread holds the mutex would never get it. */
__attribute__((constructor)) static void guard_forks(void) { pthread_atfork(lock, unlock, unlock); }

static void *zeroed_pages(size_t size) {
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

static entry *new_entry(void) {
    entry *e = spare_entries;
    if (e) {
        spare_entries = e->next;
        return e;
    }
    if (latest_slab->used == SLAB_ENTRIES) {
        slab *another = zeroed_pages(sizeof *another);
        if (!another) return NULL;
        another->earlier = latest_slab;
        latest_slab = another;
    }
    return &latest_slab->entries[latest_slab->used++];
}

static void recycle(entry *e) {
    if (e->frames) free(e->frames);
    e->next = spare_entries;
    spare_entries = e;
}

static entry **bucket_of(gl_key key) {
    uint64_t mixed = (key.value + key.space) * UINT64_C(0x9E3779B97F4A7C15);
    return &buckets[(mixed >> 32) & (bucket_count - 1)];
}

/* A key names its newest entry; an older one with that key only waits for its children. */
static entry *find(gl_key key) {
    entry *newest = NULL;
    if (!key.space) return NULL;
    for (entry *e = *bucket_of(key); e; e = e->next)
        if (e->object.key.value == key.value && e->object.key.space == key.space &&
            (!newest || e->serial > newest->serial))
            newest = e;
    return newest;
}

static void link_entry(entry *e) {
    entry **head = bucket_of(e->object.key);
    e->next = *head;
    *head = e;
}

static void grow(void) {
    entry **old = buckets, **larger = zeroed_pages(bucket_count * 4 * sizeof *larger);
    size_t old_count = bucket_count;
    if (!larger) return; /* longer chains still work */
    buckets = larger;
    bucket_count *= 4;
    for (size_t i = 0; i < old_count; i++)
        for (entry *e = old[i], *next; e; e = next) {
            next = e->next;
            link_entry(e);
        }
    if (old != first_buckets) munmap(old, old_count * sizeof *old);
}

static void count(int32_t type, int32_t device, int64_t amount) {
    if (type == GL_UNCOUNTED) return;
    if (device < 0 || device >= GL_DEVICES) device = GL_DEVICES - 1;
    devices_seen |= UINT64_C(1) << device;
    totals[device][type] += amount;
    if (totals[device][type] > peaks[device][type]) peaks[device][type] = totals[device][type];
}

static void bury_if_dead(entry *e) {
    while (e && !e->references && !e->children) {
        entry *parent = e->parent, **link = bucket_of(e->object.key);
        while (*link != e) link = &(*link)->next;
        *link = e->next;
        entry_count--;
        count(e->object.type, e->object.device, -e->object.amount);
        recycle(e);
        if (parent) parent->children--;
        e = parent;
    }
}

static void **capture_frames(void) {
#ifdef __GLIBC__
    if (__atomic_load_n(&tracing, __ATOMIC_RELAXED)) {
        void **frames = calloc(GL_FRAMES, sizeof *frames);
        if (frames) backtrace(frames, GL_FRAMES);
        return frames;
    }
#endif
    return NULL;
}

void gl_add(gl_object object) {
    void **frames = capture_frames();
    uint32_t (*where)(void) = __atomic_load_n(&stamp, __ATOMIC_RELAXED);
    uint32_t site = where ? where() : 0;
    entry *e, *stale;
    lock();
    if (!(e = new_entry())) {
        unlock();
        free(frames);
        return;
    }
    *e = (entry){.object = object, .references = 1, .site = site, .frames = frames};
    if ((stale = find(object.key))) { /* the driver reused the handle, so the old object is gone */
        stale->references = 0;
        bury_if_dead(stale);
    }
    if ((e->parent = find(object.parent))) e->parent->children++;
    e->serial = __atomic_add_fetch(&gpuleak_serial, 1, __ATOMIC_RELAXED);
    link_entry(e);
    count(object.type, object.device, object.amount);
    if (++entry_count > 2 * bucket_count) grow();
    unlock();
}

int gl_retain(gl_key key) {
    lock();
    entry *e = find(key);
    int found = e != NULL;
    if (found) e->references++;
    unlock();
    return found;
}

int gl_take(gl_key key, gl_object *taken) {
    lock();
    entry *e = find(key);
    int found = e && e->references;
    if (found) {
        if (taken) *taken = e->object;
        e->references--;
        bury_if_dead(e);
    }
    unlock();
    return found;
}

int gl_release(gl_key key) { return gl_take(key, NULL); }

int gl_has(gl_key key) {
    lock();
    int found = find(key) != NULL;
    unlock();
    return found;
}

int gl_retype(gl_key key, int32_t type) {
    lock();
    entry *e = find(key);
    if (e) {
        count(e->object.type, e->object.device, -e->object.amount);
        count(e->object.type = type, e->object.device, e->object.amount);
    }
    unlock();
    return e != NULL;
}

int gl_release_range(uint32_t space, uint64_t address, uint64_t size) {
    gl_object mapping;
    for (uint64_t at = address; at < address + size; at += (uint64_t)mapping.amount)
        if (!gl_take((gl_key){space, at}, &mapping) || !mapping.amount) return 0;
    return 1;
}

int64_t gl_total(int32_t type, int32_t device) {
    lock();
    int64_t total = totals[device][type];
    unlock();
    return total;
}

void gl_adjust(int32_t type, int32_t device, int64_t amount) {
    lock();
    count(type, device, amount);
    unlock();
}

void gl_drop_owner(uint64_t owner) {
    lock();
    for (size_t i = 0; i < bucket_count; i++)
        for (entry *e = buckets[i]; e;) {
            if (e->object.owner == owner && e->references) {
                e->references = 0;
                bury_if_dead(e);
                e = buckets[i]; /* burying may have freed any entry of this chain */
            } else {
                e = e->next;
            }
        }
    unlock();
}

void gl_each(void (*visit)(const gl_object *, uint64_t, uint32_t, void *), void *context) {
    lock();
    for (size_t i = 0; i < bucket_count; i++)
        for (entry *e = buckets[i]; e; e = e->next) visit(&e->object, e->serial, e->site, context);
    unlock();
}

void gpuleak_stamp_with(uint32_t (*where)(void)) { __atomic_store_n(&stamp, where, __ATOMIC_RELAXED); }

void gpuleak_read(int32_t device, int64_t *totals_out, int64_t *peaks_out) {
    lock();
    memcpy(totals_out, totals[device], sizeof totals[0]);
    memcpy(peaks_out, peaks[device], sizeof peaks[0]);
    unlock();
}

uint64_t gpuleak_devices(void) {
    lock();
    uint64_t seen = devices_seen;
    unlock();
    return seen;
}

void gpuleak_reset_peaks(void) {
    lock();
    memcpy(peaks, totals, sizeof peaks);
    unlock();
}

void gpuleak_clear(void) {
    lock();
    for (size_t i = 0; i < bucket_count; i++) {
        for (entry *e = buckets[i], *next; e; e = next) {
            next = e->next;
            recycle(e);
        }
        buckets[i] = NULL;
    }
    if (buckets != first_buckets) munmap(buckets, bucket_count * sizeof *buckets);
    memset(buckets = first_buckets, 0, sizeof first_buckets);
    bucket_count = FIRST_BUCKETS;
    for (slab *spent; (spent = latest_slab) != &first_slab; munmap(spent, sizeof *spent))
        latest_slab = spent->earlier;
    spare_entries = NULL;
    first_slab.used = entry_count = 0;
    memset(totals, 0, sizeof totals);
    memset(peaks, 0, sizeof peaks);
    unlock();
}

void gpuleak_trace(int enabled) {
    __atomic_store_n(&tracing, enabled, __ATOMIC_RELAXED);
    free(capture_frames()); /* the first backtrace loads the unwinder: not inside a driver call */
}

size_t gpuleak_survivors(uint64_t serial, gl_survivor *out, size_t capacity) {
    size_t found = 0;
    lock();
    for (size_t i = 0; i < bucket_count; i++)
        for (entry *e = buckets[i]; e; e = e->next) {
            if (e->serial <= serial || e->object.type == GL_UNCOUNTED) continue;
            if (found < capacity) {
                out[found] = (gl_survivor){e->object.key.value, e->serial, e->object.amount,
                                           e->object.type, e->object.device, e->site, {0}};
                if (e->frames) memcpy(out[found].frames, e->frames, sizeof out->frames);
            }
            found++;
        }
    unlock();
    return found;
}
