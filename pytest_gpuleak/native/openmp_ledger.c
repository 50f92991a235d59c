/* An OMPT tool that keeps a ledger of what OpenMP has allocated on offload devices. */
#include "ledger.h"
#include "openmp_abi.h"

enum { MAPPED_BYTES = 1 };

/* meters/openmp.py reads this. */
GL_EXPORT enum { NOT_LOADED, WATCHING, NO_CALLBACK } gpuleak_openmp_state;

/* Two devices may hand out the same address. */
static gl_key key(int device, void *address) { return (gl_key){(uint32_t)device + 1, (uintptr_t)address}; }

static void on_data_operation(int endpoint, void *task, void *target, void *operation_id, int operation, void *source,
                              int source_device, void *destination, int destination_device, size_t size,
                              const void *caller) {
    (void)task, (void)target, (void)operation_id, (void)caller;
    if ((operation == GL_DATA_ALLOC || operation == GL_DATA_ALLOC_ASYNC) && endpoint & GL_SCOPE_END && destination)
        gl_add((gl_object){.key = key(destination_device, destination), .type = MAPPED_BYTES,
                           .device = destination_device, .amount = (int64_t)size});
    /* LLVM names a deleted block as the source, and the standard as the destination. */
    if ((operation == GL_DATA_DELETE || operation == GL_DATA_DELETE_ASYNC) && endpoint & GL_SCOPE_BEGIN)
        gl_release(destination ? key(destination_device, destination) : key(source_device, source));
}

static int initialize(gl_function (*lookup)(const char *), int host_device, void *tool_data) {
    int (*set_callback)(int, gl_function) = (int (*)(int, gl_function))lookup("ompt_set_callback");
    int works = set_callback && set_callback(GL_CALLBACK_DATA_OP, (gl_function)on_data_operation) >= GL_SET_SOMETIMES;
    (void)host_device, (void)tool_data;
    gpuleak_openmp_state = works ? WATCHING : NO_CALLBACK;
    return works;
}

static void finalize(void *tool_data) { (void)tool_data; }

GL_EXPORT gl_ompt_tool *ompt_start_tool(unsigned int version, const char *runtime) {
    static gl_ompt_tool tool = {initialize, finalize, 0};
    (void)version, (void)runtime;
    return &tool;
}
