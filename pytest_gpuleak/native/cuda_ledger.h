#ifndef GPULEAK_CUDA_LEDGER_H
#define GPULEAK_CUDA_LEDGER_H

#include "ledger.h"

/* meters/cupti.py lists these in the same order. */
enum {
    GL_DEVICE_BYTES = 1, GL_PINNED_BYTES, GL_STREAMS, GL_EVENTS, GL_MODULES, GL_GRAPHS, GL_CONTEXTS,
    GL_CONTEXTS_EVER, GL_TEXTURES, GL_SURFACES, GL_POOLS, GL_ADDRESS_RANGES, GL_LINK_STATES, GL_IMPORTS,
    GL_MULTICASTS, GL_GREEN_CONTEXTS,
    GL_ARRAY_STAND_INS, GL_PHYSICAL_STAND_INS /* not reported: see before_destroy */
};

/* The driver's own queries, passed in so that nothing links against it. docs/meters.md says why
 * a callback has to make them. */
typedef struct {
    int (*context_device)(int *device);
    int (*address_range)(uint64_t *base, size_t *size, uint64_t address);
    int (*capture_info)(uint64_t stream, int *status, uint64_t *id, uint64_t *graph, void *nodes, size_t *count);
    int (*pointer_attributes)(unsigned count, const int *attributes, void **values, uint64_t address);
} gl_driver;

/* Counts frees of a null pointer: a harmless call that proves callbacks arrive. */
GL_EXPORT extern uint64_t gpuleak_cuda_pings;
/* Starts an empty ledger. */
GL_EXPORT void gpuleak_cuda_begin(const gl_driver *driver);
/* The driver callback ids to enable, ending in 0. */
GL_EXPORT const uint32_t *gpuleak_cuda_calls(void);
GL_EXPORT void gpuleak_cuda_callback(void *unused, int domain, uint32_t id, const void *data);

#endif
