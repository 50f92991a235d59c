/* Uses the system's OpenCL loader, and never pyopencl. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

static cl_context context;

int start(void) {
    cl_platform_id platform;
    cl_device_id device;
    cl_int error = clGetPlatformIDs(1, &platform, NULL);
    if (!error) error = clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    if (!error) context = clCreateContext(NULL, 1, &device, NULL, NULL, &error);
    return error;
}

void use_buffer(size_t size, int retains, int releases) {
    cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, size, NULL, NULL);
    while (retains--) clRetainMemObject(buffer);
    while (releases--) clReleaseMemObject(buffer);
}
