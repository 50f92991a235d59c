// Linked with the static CUDA runtime, so nothing in it can be interposed by name.
#include <cuda_runtime.h>

#include <thread>

extern "C" {

int lose_device_block(size_t size) {
    void *block;
    return cudaMalloc(&block, size);
}

int lose_device_block_on_thread(size_t size) {
    int status;
    std::thread([&] { status = lose_device_block(size); }).join();
    return status;
}

int lose_async_block(size_t size) {
    void *block;
    return cudaMallocAsync(&block, size, 0);
}

int lose_pinned_block(size_t size) {
    void *block;
    return cudaMallocHost(&block, size);
}

int lose_pitched_block(size_t width, size_t height) {
    void *block;
    size_t pitch;
    return cudaMallocPitch(&block, &pitch, width, height);
}

int lose_float_array(size_t width, size_t height) {
    cudaArray_t array;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    return cudaMallocArray(&array, &format, width, height);
}

int lose_stream() {
    cudaStream_t stream;
    return cudaStreamCreate(&stream);
}

int lose_event() {
    cudaEvent_t event;
    return cudaEventCreate(&event);
}

int lose_graph() {
    cudaGraph_t graph;
    return cudaGraphCreate(&graph, 0);
}

int use_and_free_everything() {
    void *device, *pinned, *ordered;
    cudaStream_t stream;
    cudaEvent_t event;
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    cudaMalloc(&device, 4096);
    cudaMallocHost(&pinned, 4096);
    cudaStreamCreate(&stream);
    cudaEventCreate(&event);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    cudaMallocAsync(&ordered, 4096, stream);
    cudaMemcpyAsync(ordered, pinned, 4096, cudaMemcpyDefault, stream);
    cudaFreeAsync(ordered, stream);
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&runnable, graph, 0);
    cudaGraphLaunch(runnable, stream);
    cudaStreamSynchronize(stream);
    cudaGraphExecDestroy(runnable);
    cudaGraphDestroy(graph);
    cudaEventDestroy(event);
    cudaStreamDestroy(stream);
    cudaFreeHost(pinned);
    cudaFree(device);
    return cudaGetLastError();
}

// Each call frees the oldest of many blocks, all made by the first call.
int turn_ring() {
    static void *ring[1000];
    static int next;
    if (!ring[0])
        for (void *&block : ring) cudaMalloc(&block, 4096);
    next = (next + 1) % 1000;
    cudaFree(ring[next]);
    return cudaMalloc(&ring[next], 4096);
}
}
