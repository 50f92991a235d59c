/* The part of the CUDA driver's and CUPTI's binary interface that the ledger reads.
 * It is the same in CUDA 12 and 13. tests/native/cuda_abi_check.c compares it with the headers. */
#ifndef GPULEAK_CUDA_ABI_H
#define GPULEAK_CUDA_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { GL_DOMAIN_DRIVER = 1, GL_DOMAIN_RESOURCE = 3 };
enum { GL_API_ENTER = 0, GL_API_EXIT = 1 };
enum { GL_CONTEXT_CREATED = 1, GL_CONTEXT_DESTROYING = 2 };
enum { GL_LOCATION_DEVICE = 1, GL_LOCATION_PART_OF_DEVICE = 6, GL_STREAM_PER_THREAD = 2 };
enum { GL_POINTER_MEMORY_TYPE = 2, GL_POINTER_DEVICE = 9, GL_MEMORY_TYPE_HOST = 1 };
enum { GL_NODE_GRAPH = 4, GL_NODE_ALLOC = 10, GL_NODE_FREE = 11, GL_CHILD_MOVED = 1 };
enum { GL_ARRAY_LAYERED = 0x01, GL_ARRAY_CUBEMAP = 0x04, GL_ARRAY_SPARSE = 0x40, GL_ARRAY_DEFERRED = 0x80 };

typedef struct {
    int site;
    const char *function_name;
    const void *params;
    const int *result;
    const char *symbol_name;
    void *context;
    uint32_t context_uid;
} gl_callback_data;

typedef struct { void *context; } gl_resource_data;
typedef struct { size_t width, height; int format; unsigned channels; } gl_array_2d;
typedef struct { size_t width, height, depth; int format; unsigned channels, flags; } gl_array_3d;
typedef struct { int type, handle_types, location_type, location_id; } gl_allocation_prop;
typedef struct {
    gl_allocation_prop pool;
    char rest_of_pool_and_access[88];
    size_t size;
    uint64_t address;
} gl_alloc_node;
typedef struct {
    int type, reserved[3];
    union { gl_alloc_node alloc; uint64_t freed; struct { uint64_t graph; int ownership; } child; };
} gl_node;

/* The leading parameters of each call; calls of one shape share a struct. */
typedef struct { uint64_t *out; } gl_create_params;
typedef struct { uint64_t handle; } gl_destroy_params;
typedef struct { uint64_t *out; size_t size; } gl_alloc_params;
typedef struct { uint64_t *out; size_t *pitch; size_t width, height; } gl_pitch_params;
typedef struct { uint64_t *out; size_t size; uint64_t stream; } gl_async_params;
typedef struct { uint64_t *out; size_t size; void *pool; uint64_t stream; } gl_pool_params;
typedef struct { uint64_t handle, stream; } gl_free_async_params;
typedef struct { uint64_t address; size_t size; } gl_range_params;
typedef struct { uint64_t *out; const void *descriptor; } gl_array_params;
typedef struct { uint64_t *out; const gl_array_3d *descriptor; unsigned levels; } gl_mipmap_params;
typedef struct { uint64_t *out; size_t size; const gl_allocation_prop *prop; } gl_physical_params;
typedef struct { uint64_t address; size_t size, offset; uint64_t handle; } gl_map_params;
typedef struct { uint64_t stream; uint64_t *graph; } gl_end_capture_params;
typedef struct { unsigned count; void *options, *values; uint64_t *out; } gl_link_params;
typedef struct { uint64_t *out; uint64_t graph; } gl_instantiate_params;
typedef struct { void *out; uint64_t graph; void *after; size_t count; const gl_node *node; } gl_node_params;
typedef struct { void *out; uint64_t graph; void *after, *edges; size_t count; const gl_node *node; } gl_node_v2_params;
typedef struct { void *out; uint64_t graph; void *after; size_t count; const gl_alloc_node *node; } gl_alloc_node_params;
typedef struct { void *out; uint64_t graph; void *after; size_t count; uint64_t address; } gl_free_node_params;

/* X(function, CUPTI callback id, what it does, which handles it does it to) */
#define GL_DRIVER_CALLS(X) \
    X(cuMemAlloc_v2, 243, ALLOC, MEMORY) \
    X(cuMemAllocManaged, 371, ALLOC, MEMORY) \
    X(cuMemAllocPitch_v2, 244, ALLOC_PITCH, MEMORY) \
    X(cuMemAllocAsync, 598, ALLOC_ASYNC, MEMORY) \
    X(cuMemAllocAsync_ptsz, 599, ALLOC_ASYNC, MEMORY) \
    X(cuMemAllocFromPoolAsync, 611, ALLOC_POOL, MEMORY) \
    X(cuMemAllocFromPoolAsync_ptsz, 612, ALLOC_POOL, MEMORY) \
    X(cuMemFree_v2, 245, DESTROY, MEMORY) \
    X(cuMemFreeAsync, 600, FREE_ASYNC, MEMORY) \
    X(cuMemFreeAsync_ptsz, 601, FREE_ASYNC, MEMORY) \
    X(cuMemAllocHost_v2, 294, ALLOC, PINNED) \
    X(cuMemHostAlloc, 39, ALLOC, PINNED) \
    X(cuMemFreeHost, 38, DESTROY, PINNED) \
    X(cuMemHostRegister, 301, REGISTER, REGISTERED) \
    X(cuMemHostRegister_v2, 379, REGISTER, REGISTERED) \
    X(cuMemHostUnregister, 302, DESTROY, REGISTERED) \
    X(cuArrayCreate_v2, 272, ARRAY_2D, ARRAY) \
    X(cuArray3DCreate_v2, 274, ARRAY_3D, ARRAY) \
    X(cuArrayDestroy, 89, DESTROY, ARRAY) \
    X(cuMipmappedArrayCreate, 347, ARRAY_MIPMAP, MIPMAP) \
    X(cuMipmappedArrayDestroy, 349, DESTROY, MIPMAP) \
    X(cuMemCreate, 549, ALLOC_PHYSICAL, PHYSICAL) \
    X(cuMemRetainAllocationHandle, 565, RETAIN, PHYSICAL) \
    X(cuMemRelease, 550, DESTROY, PHYSICAL) \
    X(cuMemMap, 551, MAP, MAPPING) \
    X(cuMemUnmap, 552, UNMAP, MAPPING) \
    X(cuStreamCreate, 124, CREATE, STREAM) \
    X(cuStreamCreateWithPriority, 367, CREATE, STREAM) \
    X(cuGreenCtxStreamCreate, 758, CREATE, STREAM) \
    X(cuStreamDestroy, 127, DESTROY, STREAM) \
    X(cuStreamDestroy_v2, 326, DESTROY, STREAM) \
    X(cuEventCreate, 118, CREATE, EVENT) \
    X(cuIpcOpenEventHandle, 335, CREATE, EVENT) \
    X(cuEventDestroy, 122, DESTROY, EVENT) \
    X(cuEventDestroy_v2, 325, DESTROY, EVENT) \
    X(cuModuleLoad, 18, CREATE, MODULE) \
    X(cuModuleLoadData, 19, CREATE, MODULE) \
    X(cuModuleLoadDataEx, 20, CREATE, MODULE) \
    X(cuModuleLoadFatBinary, 21, CREATE, MODULE) \
    X(cuModuleUnload, 22, DESTROY, MODULE) \
    X(cuLibraryLoadData, 678, CREATE, LIBRARY) \
    X(cuLibraryLoadFromFile, 679, CREATE, LIBRARY) \
    X(cuLibraryUnload, 680, DESTROY, LIBRARY) \
    X(cuGraphCreate, 501, CREATE, GRAPH) \
    X(cuGraphClone, 523, CREATE, GRAPH) \
    X(cuStreamBeginCaptureToGraph, 720, BORROW_GRAPH, CAPTURE) \
    X(cuStreamBeginCaptureToGraph_ptsz, 721, BORROW_GRAPH, CAPTURE) \
    X(cuStreamEndCapture, 497, END_CAPTURE, GRAPH) \
    X(cuStreamEndCapture_ptsz, 498, END_CAPTURE, GRAPH) \
    X(cuGraphDestroy, 517, DESTROY, GRAPH) \
    X(cuGraphInstantiate, 513, INSTANTIATE, GRAPH_EXEC) \
    X(cuGraphInstantiate_v2, 578, INSTANTIATE, GRAPH_EXEC) \
    X(cuGraphInstantiateWithFlags, 643, INSTANTIATE, GRAPH_EXEC) \
    X(cuGraphInstantiateWithParams, 656, INSTANTIATE, GRAPH_EXEC) \
    X(cuGraphInstantiateWithParams_ptsz, 657, INSTANTIATE, GRAPH_EXEC) \
    X(cuGraphExecDestroy, 516, DESTROY, GRAPH_EXEC) \
    X(cuGraphLaunch, 514, LAUNCH, GRAPH_EXEC) \
    X(cuGraphLaunch_ptsz, 515, LAUNCH, GRAPH_EXEC) \
    X(cuGraphAddNode, 712, ADD_NODE, GRAPH) \
    X(cuGraphAddNode_v2, 723, ADD_NODE_V2, GRAPH) \
    X(cuGraphAddNode_v3, 863, ADD_NODE_V2, GRAPH) \
    X(cuGraphAddMemAllocNode, 638, ADD_ALLOC_NODE, GRAPH) \
    X(cuGraphAddMemFreeNode, 639, ADD_FREE_NODE, GRAPH) \
    X(cuTexObjectCreate, 339, CREATE, TEXTURE) \
    X(cuTexObjectDestroy, 340, DESTROY, TEXTURE) \
    X(cuSurfObjectCreate, 343, CREATE, SURFACE) \
    X(cuSurfObjectDestroy, 344, DESTROY, SURFACE) \
    X(cuMemPoolCreate, 607, CREATE, POOL) \
    X(cuMemPoolImportFromShareableHandle, 614, CREATE, POOL) \
    X(cuMemPoolDestroy, 608, DESTROY, POOL) \
    X(cuMemAddressReserve, 547, CREATE, ADDRESS_RANGE) \
    X(cuMemAddressFree, 548, DESTROY, ADDRESS_RANGE) \
    X(cuLinkCreate, 362, CREATE_LINK, LINK_STATE) \
    X(cuLinkCreate_v2, 381, CREATE_LINK, LINK_STATE) \
    X(cuLinkDestroy, 366, DESTROY, LINK_STATE) \
    X(cuGreenCtxCreate, 743, CREATE, GREEN_CONTEXT) \
    X(cuGreenCtxDestroy, 744, DESTROY, GREEN_CONTEXT) \
    X(cuMulticastCreate, 706, CREATE_MULTICAST, PHYSICAL) \
    X(cuMemImportFromShareableHandle, 555, IMPORT, PHYSICAL) \
    X(cuMemPoolImportPointer, 616, IMPORT, MEMORY) \
    X(cuExternalMemoryGetMappedBuffer, 486, IMPORT, MEMORY) \
    X(cuExternalMemoryGetMappedMipmappedArray, 487, IMPORT, MIPMAP) \
    X(cuIpcOpenMemHandle, 329, IMPORT, IPC_MEMORY) \
    X(cuIpcOpenMemHandle_v2, 567, IMPORT, IPC_MEMORY) \
    X(cuIpcCloseMemHandle, 330, DESTROY, IPC_MEMORY) \
    X(cuImportExternalMemory, 485, CREATE, EXTERNAL) \
    X(cuDestroyExternalMemory, 488, DESTROY, EXTERNAL) \
    X(cuImportExternalSemaphore, 489, CREATE, EXTERNAL) \
    X(cuDestroyExternalSemaphore, 494, DESTROY, EXTERNAL)

/* X(CUarray_format, value, bits per channel) */
#define GL_ARRAY_FORMATS(X) \
    X(UNSIGNED_INT8, 0x01, 8) X(UNSIGNED_INT16, 0x02, 16) X(UNSIGNED_INT32, 0x03, 32) \
    X(SIGNED_INT8, 0x08, 8) X(SIGNED_INT16, 0x09, 16) X(SIGNED_INT32, 0x0a, 32) \
    X(HALF, 0x10, 16) X(FLOAT, 0x20, 32) \
    X(UNORM_INT16X1, 0xc3, 16) X(UNORM_INT16X2, 0xc4, 16) X(UNORM_INT16X4, 0xc5, 16) \
    X(SNORM_INT16X1, 0xc9, 16) X(SNORM_INT16X2, 0xca, 16) X(SNORM_INT16X4, 0xcb, 16)

#endif
