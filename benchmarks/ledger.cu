#include <cuda_runtime.h>

#include <chrono>

__global__ void nothing() {}

template <class Work> static double microseconds_each(Work work) {
    const int count = 5000;
    auto began = std::chrono::steady_clock::now();
    for (int i = 0; i < count; i++) work();
    cudaDeviceSynchronize();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - began).count() / count;
}

extern "C" double launch() {
    return microseconds_each([] { nothing<<<1, 1>>>(); });
}

extern "C" double malloc_and_free() {
    static void *anchor;  // keeps the driver's 2 MiB page, so that only the call is timed
    if (!anchor) cudaMalloc(&anchor, 4096);
    return microseconds_each([] {
        void *block;
        cudaMalloc(&block, 4096);
        cudaFree(block);
    });
}

extern "C" double async_malloc_and_free() {
    return microseconds_each([] {
        void *block;
        cudaMallocAsync(&block, 4096, cudaStreamPerThread);
        cudaFreeAsync(block, cudaStreamPerThread);
    });
}
