/* Compiles only if cuda_abi.h agrees with NVIDIA's headers. */
#include <cupti.h>

#include "cuda_abi.h"

#define SAME(a, b) _Static_assert((long)(a) == (long)(b), #a " is not " #b);
#define FIELD(ours, our_field, theirs, their_field)               \
    SAME(offsetof(ours, our_field), offsetof(theirs, their_field)) \
    SAME(sizeof(((ours *)0)->our_field), sizeof(((theirs *)0)->their_field))
#define PARAM(shape, ours, call, theirs) FIELD(gl_##shape##_params, ours, call##_params, theirs)

#if CUDA_VERSION >= 12060 /* earlier ones lack the newest calls, under no other number */
#define CHECK_ID(name, id, action, space) SAME(CUPTI_DRIVER_TRACE_CBID_##name, id)
GL_DRIVER_CALLS(CHECK_ID)
#endif
#define CHECK_FORMAT(name, value, bits) SAME(CU_AD_FORMAT_##name, value)
GL_ARRAY_FORMATS(CHECK_FORMAT)

SAME(GL_DOMAIN_DRIVER, CUPTI_CB_DOMAIN_DRIVER_API)
SAME(GL_DOMAIN_RESOURCE, CUPTI_CB_DOMAIN_RESOURCE)
SAME(GL_API_ENTER, CUPTI_API_ENTER)
SAME(GL_API_EXIT, CUPTI_API_EXIT)
SAME(GL_CONTEXT_CREATED, CUPTI_CBID_RESOURCE_CONTEXT_CREATED)
SAME(GL_CONTEXT_DESTROYING, CUPTI_CBID_RESOURCE_CONTEXT_DESTROY_STARTING)
SAME(GL_LOCATION_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE)
SAME(GL_ARRAY_LAYERED, CUDA_ARRAY3D_LAYERED)
SAME(GL_ARRAY_CUBEMAP, CUDA_ARRAY3D_CUBEMAP)
SAME(GL_ARRAY_SPARSE, CUDA_ARRAY3D_SPARSE)
SAME(GL_ARRAY_DEFERRED, CUDA_ARRAY3D_DEFERRED_MAPPING)
SAME(39, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED)

FIELD(gl_callback_data, site, CUpti_CallbackData, callbackSite)
FIELD(gl_callback_data, params, CUpti_CallbackData, functionParams)
FIELD(gl_callback_data, result, CUpti_CallbackData, functionReturnValue)
FIELD(gl_callback_data, context, CUpti_CallbackData, context)
FIELD(gl_callback_data, context_uid, CUpti_CallbackData, contextUid)
FIELD(gl_resource_data, context, CUpti_ResourceData, context)
FIELD(gl_array_2d, format, CUDA_ARRAY_DESCRIPTOR, Format)
FIELD(gl_array_2d, channels, CUDA_ARRAY_DESCRIPTOR, NumChannels)
FIELD(gl_array_3d, depth, CUDA_ARRAY3D_DESCRIPTOR, Depth)
FIELD(gl_array_3d, channels, CUDA_ARRAY3D_DESCRIPTOR, NumChannels)
FIELD(gl_array_3d, flags, CUDA_ARRAY3D_DESCRIPTOR, Flags)
FIELD(gl_allocation_prop, location_type, CUmemAllocationProp, location.type)
FIELD(gl_allocation_prop, location_id, CUmemAllocationProp, location.id)

PARAM(create, out, cuStreamCreate, phStream)
PARAM(create, out, cuEventCreate, phEvent)
PARAM(create, out, cuLibraryLoadData, library)
PARAM(create, out, cuGraphInstantiateWithFlags, phGraphExec)
PARAM(destroy, handle, cuMemFree_v2, dptr)
PARAM(destroy, handle, cuMemRelease, handle)
PARAM(alloc, size, cuMemAlloc_v2, bytesize)
PARAM(alloc, size, cuMemAllocManaged, bytesize)
PARAM(alloc, size, cuMemAllocHost_v2, bytesize)
PARAM(alloc, size, cuMemHostAlloc, bytesize)
PARAM(pitch, pitch, cuMemAllocPitch_v2, pPitch)
PARAM(pitch, height, cuMemAllocPitch_v2, Height)
PARAM(async, stream, cuMemAllocAsync, hStream)
PARAM(pool, stream, cuMemAllocFromPoolAsync, hStream)
PARAM(free_async, stream, cuMemFreeAsync, hStream)
PARAM(range, size, cuMemHostRegister_v2, bytesize)
PARAM(range, size, cuMemUnmap, size)
PARAM(array, descriptor, cuArray3DCreate_v2, pAllocateArray)
PARAM(mipmap, levels, cuMipmappedArrayCreate, numMipmapLevels)
PARAM(physical, prop, cuMemCreate, prop)
PARAM(map, handle, cuMemMap, handle)
PARAM(end_capture, graph, cuStreamEndCapture, phGraph)
PARAM(link, out, cuLinkCreate_v2, stateOut)
PARAM(instantiate, graph, cuGraphInstantiateWithFlags, hGraph)
PARAM(instantiate, graph, cuGraphInstantiateWithParams, hGraph)
PARAM(node, node, cuGraphAddNode, nodeParams)
PARAM(node_v2, node, cuGraphAddNode_v2, nodeParams)
PARAM(alloc_node, node, cuGraphAddMemAllocNode, nodeParams)
PARAM(free_node, address, cuGraphAddMemFreeNode, dptr)

SAME(GL_POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
SAME(GL_POINTER_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
SAME(GL_MEMORY_TYPE_HOST, CU_MEMORYTYPE_HOST)
SAME(GL_NODE_GRAPH, CU_GRAPH_NODE_TYPE_GRAPH)
SAME(GL_NODE_ALLOC, CU_GRAPH_NODE_TYPE_MEM_ALLOC)
SAME(GL_NODE_FREE, CU_GRAPH_NODE_TYPE_MEM_FREE)
FIELD(gl_node, alloc.pool.location_id, CUgraphNodeParams, alloc.poolProps.location.id)
FIELD(gl_node, alloc.size, CUgraphNodeParams, alloc.bytesize)
FIELD(gl_node, alloc.address, CUgraphNodeParams, alloc.dptr)
FIELD(gl_node, freed, CUgraphNodeParams, free.dptr)
#if CUDA_VERSION >= 12090
SAME(GL_CHILD_MOVED, CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE)
FIELD(gl_node, child.ownership, CUgraphNodeParams, graph.ownership)
#endif
