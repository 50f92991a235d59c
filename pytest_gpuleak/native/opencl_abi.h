/* The part of OpenCL's binary interface that the layer reads.
 * tests/native/opencl_abi_check.c compares it with the headers. */
#ifndef GPULEAK_OPENCL_ABI_H
#define GPULEAK_OPENCL_ABI_H

enum { GL_CL_SLOTS = 149 };
enum { GL_CL_INVALID_VALUE = -30, GL_CL_COMPLETE = 0 };
enum { GL_CL_LAYER_API_VERSION = 0x4240, GL_CL_LAYER_NAME = 0x4241, GL_CL_LAYER_VERSION_100 = 100 };
enum { GL_CL_MEM_SIZE = 0x1102, GL_CL_MEM_ASSOCIATED = 0x1107, GL_CL_EVENT_STATUS = 0x11D3 };
enum { GL_CL_EVENT_COMMAND_QUEUE = 0x11D0 };
enum { GL_CL_IMAGE_BUFFER = 0x1118, GL_CL_QUEUE_ON_DEVICE = 4, GL_CL_QUEUE_PROPERTIES = 0x1093 };

/* X(function, its place in the dispatch table) */
#define GL_CL_HOOKED(X) \
    X(clCreateContext, 4) X(clCreateContextFromType, 5) X(clRetainContext, 6) \
    X(clReleaseContext, 7) X(clCreateCommandQueue, 9) X(clCreateCommandQueueWithProperties, 123) \
    X(clRetainCommandQueue, 10) X(clReleaseCommandQueue, 11) X(clCreateBuffer, 14) \
    X(clCreateBufferWithProperties, 146) X(clCreateSubBuffer, 82) X(clCreateImage, 96) \
    X(clCreateImageWithProperties, 147) X(clCreateImage2D, 15) X(clCreateImage3D, 16) \
    X(clCreatePipe, 124) X(clRetainMemObject, 17) X(clReleaseMemObject, 18) X(clSVMAlloc, 126) \
    X(clSVMFree, 127) X(clCreateSampler, 22) X(clCreateSamplerWithProperties, 133) \
    X(clRetainSampler, 23) X(clReleaseSampler, 24) X(clCreateProgramWithSource, 26) \
    X(clCreateProgramWithBinary, 27) X(clCreateProgramWithBuiltInKernels, 97) \
    X(clCreateProgramWithIL, 138) X(clLinkProgram, 99) X(clRetainProgram, 28) \
    X(clReleaseProgram, 29) X(clCreateKernel, 34) X(clCreateKernelsInProgram, 35) \
    X(clCloneKernel, 137) X(clRetainKernel, 36) X(clReleaseKernel, 37) X(clCreateUserEvent, 84) \
    X(clSetUserEventStatus, 85) X(clRetainEvent, 43) X(clReleaseEvent, 44) \
    X(clEnqueueReadBuffer, 48) X(clEnqueueWriteBuffer, 49) X(clEnqueueCopyBuffer, 50) \
    X(clEnqueueReadBufferRect, 86) X(clEnqueueWriteBufferRect, 87) \
    X(clEnqueueCopyBufferRect, 88) X(clEnqueueFillBuffer, 102) X(clEnqueueReadImage, 51) \
    X(clEnqueueWriteImage, 52) X(clEnqueueCopyImage, 53) X(clEnqueueCopyImageToBuffer, 54) \
    X(clEnqueueCopyBufferToImage, 55) X(clEnqueueFillImage, 103) X(clEnqueueMapBuffer, 56) \
    X(clEnqueueMapImage, 57) X(clEnqueueUnmapMemObject, 58) X(clEnqueueMigrateMemObjects, 104) \
    X(clEnqueueNDRangeKernel, 59) X(clEnqueueTask, 60) X(clEnqueueNativeKernel, 61) \
    X(clEnqueueMarker, 62) X(clEnqueueMarkerWithWaitList, 105) \
    X(clEnqueueBarrierWithWaitList, 106) X(clEnqueueAcquireGLObjects, 72) \
    X(clEnqueueReleaseGLObjects, 73) X(clEnqueueSVMFree, 128) X(clEnqueueSVMMemcpy, 129) \
    X(clEnqueueSVMMemFill, 130) X(clEnqueueSVMMap, 131) X(clEnqueueSVMUnmap, 132) \
    X(clEnqueueSVMMigrateMem, 139) X(clCreateSubDevices, 93) X(clRetainDevice, 94) \
    X(clReleaseDevice, 95) X(clGetExtensionFunctionAddress, 65) \
    X(clGetExtensionFunctionAddressForPlatform, 107)

#define GL_CL_CALLED(X) \
    X(clGetCommandQueueInfo, 12) X(clGetMemObjectInfo, 20) X(clGetImageInfo, 21) \
    X(clGetEventInfo, 42) X(clFlush, 46)

#endif
