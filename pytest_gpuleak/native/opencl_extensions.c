/* Extension functions bypass the layers: an application asks for the driver's address and calls
 * that. So it is given a wrapper. Each driver has its own address, and so its own wrappers. */
#include <string.h>

#include "opencl_layer.h"

enum { DRIVERS = 4 }; /* that offer the same function; any further one goes uncounted */

/* Defines a function's wrappers. `body` is their code, in which REAL is the driver's function. */
#define WRAPS(name, result, parameters, body) \
    static function real_##name[DRIVERS]; \
    WRAPPER(name, 0, result, parameters, body) WRAPPER(name, 1, result, parameters, body) \
    WRAPPER(name, 2, result, parameters, body) WRAPPER(name, 3, result, parameters, body)
#define WRAPPER(name, driver, result, parameters, body) \
    static result name##_##driver parameters { \
        result(*REAL) parameters = (result(*) parameters)__atomic_load_n(&real_##name[driver], __ATOMIC_ACQUIRE); \
        body \
    }

/* Intel's unified shared memory (USM). */
WRAPS(clHostMemAllocINTEL, pointer, (pointer context, pointer properties, size_t size, uint32_t alignment, pointer error), {
    pointer block = REAL(context, properties, size, alignment, error);
    gl_add_block(block, size);
    return block;
})
#define ALLOCATES_ON_A_DEVICE(name) \
    WRAPS(name, pointer, (pointer context, pointer device, pointer properties, size_t size, uint32_t alignment, pointer error), { \
        pointer block = REAL(context, device, properties, size, alignment, error); \
        gl_add_block(block, size); \
        return block; \
    })
ALLOCATES_ON_A_DEVICE(clDeviceMemAllocINTEL)
ALLOCATES_ON_A_DEVICE(clSharedMemAllocINTEL)

/* A block leaves the ledger before the driver can reuse it, and comes back if the driver refuses. */
#define FREES(name) \
    WRAPS(name, status, (pointer context, pointer block), { \
        gl_object taken; \
        int known = gl_take(key(ADDRESS, block), &taken); \
        status result = REAL(context, block); \
        if (result && known) gl_add(taken); \
        return result; \
    })
FREES(clMemFreeINTEL)
FREES(clMemBlockingFreeINTEL)

#define ENQUEUES(name, ...) \
    WRAPS(name, status, (pointer queue, PARAMETERS(__VA_ARGS__), uint32_t waits, pointer wait_list, pointer *event), { \
        return gl_enqueued(REAL(queue, ARGUMENTS(__VA_ARGS__), waits, wait_list, event), queue, waits, wait_list, event); \
    })
ENQUEUES(clEnqueueMemcpyINTEL, uint32_t, pointer, pointer, size_t)
ENQUEUES(clEnqueueMemFillINTEL, pointer, pointer, size_t, size_t)
ENQUEUES(clEnqueueMemsetINTEL, pointer, uint32_t, size_t)

/* Command buffers. */
WRAPS(clCreateCommandBufferKHR, pointer, (uint32_t count, pointer *queues, pointer properties, pointer error), {
    pointer made = REAL(count, queues, properties, error);
    gl_add_handle(COMMAND_BUFFER, made, QUEUE, made ? queues[0] : NULL);
    return made;
})
WRAPS(clRetainCommandBufferKHR, status, (pointer handle), {
    status result = REAL(handle);
    if (!result) gl_retain(key(COMMAND_BUFFER, handle));
    return result;
})
WRAPS(clReleaseCommandBufferKHR, status, (pointer handle), {
    gl_release(key(COMMAND_BUFFER, handle));
    return REAL(handle);
})

#define ROW(name) {#name, real_##name, {(function)name##_0, (function)name##_1, (function)name##_2, (function)name##_3}}
static const struct { const char *name; function *real; function wrappers[DRIVERS]; } EXTENSIONS[] = {
    ROW(clHostMemAllocINTEL), ROW(clDeviceMemAllocINTEL), ROW(clSharedMemAllocINTEL),
    ROW(clMemFreeINTEL), ROW(clMemBlockingFreeINTEL),
    ROW(clEnqueueMemcpyINTEL), ROW(clEnqueueMemFillINTEL), ROW(clEnqueueMemsetINTEL),
    ROW(clCreateCommandBufferKHR), ROW(clRetainCommandBufferKHR), ROW(clReleaseCommandBufferKHR),
};

function gl_wrap_extension(const char *name, function real) {
    for (size_t row = 0; real && name && row < sizeof EXTENSIONS / sizeof *EXTENSIONS; row++)
        for (int driver = 0; driver < DRIVERS && !strcmp(name, EXTENSIONS[row].name); driver++) {
            function known = NULL, *slot = &EXTENSIONS[row].real[driver], wrapper = EXTENSIONS[row].wrappers[driver];
            int is_first = __atomic_compare_exchange_n(slot, &known, real, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
            if (is_first || known == real || wrapper == real) return wrapper;
        }
    return real;
}
