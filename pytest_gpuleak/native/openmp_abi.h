/* The part of OMPT, OpenMP's tool interface, that the ledger reads.
 * tests/native/openmp_abi_check.c compares it with omp-tools.h. */
#ifndef GPULEAK_OPENMP_ABI_H
#define GPULEAK_OPENMP_ABI_H

#include <stdint.h>

enum { GL_CALLBACK_DATA_OP = 34, GL_SET_SOMETIMES = 3, GL_SCOPE_BEGIN = 1, GL_SCOPE_END = 2 };
enum { GL_DATA_ALLOC = 1, GL_DATA_DELETE = 4, GL_DATA_ALLOC_ASYNC = 17, GL_DATA_DELETE_ASYNC = 20 };

typedef void (*gl_function)(void);
typedef struct {
    int (*initialize)(gl_function (*lookup)(const char *name), int host_device, void *tool_data);
    void (*finalize)(void *tool_data);
    uint64_t tool_data;
} gl_ompt_tool;

#endif
