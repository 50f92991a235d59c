/* A thread-safe table of live objects, shared by all the ledgers.
 * Driver threads call it while another thread holds the GIL, so it never touches Python. */
#ifndef GPULEAK_LEDGER_H
#define GPULEAK_LEDGER_H

#include <stddef.h>
#include <stdint.h>

#define GL_EXPORT __attribute__((visibility("default")))

/* ledger.py mirrors these sizes and gl_survivor. */
enum { GL_TYPES = 20, GL_DEVICES = 64, GL_FRAMES = 32 };

/* Type 0 is bookkeeping: it is tracked but never reported. */
enum { GL_UNCOUNTED = 0 };

typedef struct {
    uint32_t space; /* handles of different spaces may have the same value; 0 is "none" */
    uint64_t value;
} gl_key;

typedef struct {
    gl_key key;
    gl_key parent; /* stays alive for as long as this object does */
    uint64_t owner; /* this object dies with its owner */
    int32_t type;
    int32_t device;
    int64_t amount; /* bytes for memory, 1 for a handle */
} gl_object;

typedef struct {
    uint64_t address; /* or the handle's value */
    uint64_t serial;
    int64_t amount;
    int32_t type;
    int32_t device;
    uint32_t site;
    void *frames[GL_FRAMES];
} gl_survivor;

void gl_add(gl_object object);
int gl_retain(gl_key key);
int gl_release(gl_key key);
/* Release, and copy the object out so that a failed call can put it back. */
int gl_take(gl_key key, gl_object *taken);
int gl_has(gl_key key);
/* Counts a known object as another type from now on. */
int gl_retype(gl_key key, int32_t type);
/* Releases the mappings that cover a range. Each is keyed by its start, with its size as amount. */
int gl_release_range(uint32_t space, uint64_t address, uint64_t size);
int64_t gl_total(int32_t type, int32_t device);
void gl_adjust(int32_t type, int32_t device, int64_t amount);
void gl_drop_owner(uint64_t owner);
/* Calls `visit` for each live object. The table is locked meanwhile. */
void gl_each(void (*visit)(const gl_object *, uint64_t serial, uint32_t site, void *), void *context);

/* Counts additions, which tells in which run an object was made. */
GL_EXPORT extern uint64_t gpuleak_serial;
/* Each new object is stamped with what `where` returns: the Python line that is running. */
GL_EXPORT void gpuleak_stamp_with(uint32_t (*where)(void));
/* Fills GL_TYPES totals and as many peaks for one device. */
GL_EXPORT void gpuleak_read(int32_t device, int64_t *totals, int64_t *peaks);
GL_EXPORT uint64_t gpuleak_devices(void);
GL_EXPORT void gpuleak_reset_peaks(void);
GL_EXPORT void gpuleak_clear(void);
GL_EXPORT void gpuleak_trace(int enabled);
/* Copies up to `capacity` live objects added after `serial`; returns how many there are. */
GL_EXPORT size_t gpuleak_survivors(uint64_t serial, gl_survivor *out, size_t capacity);

#endif
