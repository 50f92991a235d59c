/* What the three files of the OpenCL layer share. */
#ifndef GPULEAK_OPENCL_LAYER_H
#define GPULEAK_OPENCL_LAYER_H

#include "ledger.h"
#include "opencl_abi.h"

/* meters/opencl_layer.py lists the counted types in the same order. Each is also a key space. */
enum {
    MEMORY = 1, CONTEXT, QUEUE, PROGRAM, KERNEL, EVENT, SAMPLER, VIEW, SUB_DEVICE, MAPPING, COMMAND_BUFFER,
    ADDRESS /* only a key space: SVM and USM blocks count as MEMORY */
};

typedef void *pointer; /* to anything that the layer does not look into, OpenCL's objects included */
typedef int32_t status;
typedef void (*function)(void);

#define AS_SLOT(name, slot) SLOT_##name = slot,
enum { GL_CL_HOOKED(AS_SLOT) GL_CL_CALLED(AS_SLOT) };

/* The next layer's functions, or the driver's. */
extern function gl_below[GL_CL_SLOTS];
#define BELOW(name, result, types) ((result(*) types)gl_below[SLOT_##name])
#define INFO(name, object, what, out) \
    (!BELOW(name, status, (pointer, uint32_t, size_t, pointer, size_t *))(object, what, sizeof *(out), out, NULL))

/* Most arguments only pass through, so a hook lists just their types. For (pointer, size_t),
 * PARAMETERS gives "pointer passed2, size_t passed1" and ARGUMENTS gives "passed2, passed1". */
#define PARAMETERS(...) EACH(AS_PARAMETER, __VA_ARGS__)
#define ARGUMENTS(...) EACH(AS_ARGUMENT, __VA_ARGS__)
#define AS_PARAMETER(type, n) type passed##n
#define AS_ARGUMENT(type, n) passed##n
#define EACH(f, ...) ELEVENTH(__VA_ARGS__, EACH10, EACH9, EACH8, EACH7, EACH6, EACH5, EACH4, EACH3, EACH2, EACH1, )(f, __VA_ARGS__)
#define ELEVENTH(_1, _2, _3, _4, _5, _6, _7, _8, _9, _10, chosen, ...) chosen
#define EACH1(f, type) f(type, 1)
#define EACH2(f, type, ...) f(type, 2), EACH1(f, __VA_ARGS__)
#define EACH3(f, type, ...) f(type, 3), EACH2(f, __VA_ARGS__)
#define EACH4(f, type, ...) f(type, 4), EACH3(f, __VA_ARGS__)
#define EACH5(f, type, ...) f(type, 5), EACH4(f, __VA_ARGS__)
#define EACH6(f, type, ...) f(type, 6), EACH5(f, __VA_ARGS__)
#define EACH7(f, type, ...) f(type, 7), EACH6(f, __VA_ARGS__)
#define EACH8(f, type, ...) f(type, 8), EACH7(f, __VA_ARGS__)
#define EACH9(f, type, ...) f(type, 9), EACH8(f, __VA_ARGS__)
#define EACH10(f, type, ...) f(type, 10), EACH9(f, __VA_ARGS__)

static inline gl_key key(uint32_t space, pointer handle) { return (gl_key){space, (uintptr_t)handle}; }

/* opencl_layer.c */
void gl_add_handle(int32_t type, pointer handle, uint32_t parent_space, pointer parent);
void gl_add_block(pointer address, size_t size);
/* Notes a command that the driver has answered with `result`, and returns that. */
status gl_enqueued(status result, pointer queue, uint32_t waits, pointer wait_list, pointer *event);

/* opencl_queues.c */
void gl_add_queue(pointer handle);
int gl_update_queue(pointer handle, int references, int used);
void gl_note_gates(pointer handle, uint32_t waits, const pointer *list);
void gl_count_unset_events(int change);
void gl_drop_finished_markers(void);

/* opencl_extensions.c: our wrapper around a driver's extension function, or that function. */
function gl_wrap_extension(const char *name, function real);

#endif
