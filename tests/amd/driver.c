/* A simulated kernel driver (KFD) for AMD GPUs. Preloaded, it lets AMD's real runtime start on a
 * machine with no card.
 *
 * It stands in for /dev/kfd, for each GPU's render node, and for the few libdrm calls that the
 * runtime makes. Memory is real: each device file is a sparse file in memory. Kernels and copies
 * are reported as done without being run. simulation.py writes the sysfs tree that goes with it. */
#define _GNU_SOURCE
#include <amdgpu.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/kfd_ioctl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* GPUS, FIRST_GPU_ID, FIRST_RENDER_MINOR and VRAM_BYTES are defined by simulation.py. */
enum { PAGE = 4096, MOST_BUFFERS = 1 << 18, MOST_QUEUES = 128, EVENT_SLOTS = 4096 };
/* Offsets into the device files, which the runtime maps. */
enum { EVENT_PAGE = 1 << 20, DOORBELL_PAGE = 2 << 20, FIRST_BUFFER = 16 << 20 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int kfd = -1, render_node = -1;

/* ---- Files ---- */

static int device_file(const char *name) {
    int file = memfd_create(name, MFD_CLOEXEC);
    return file < 0 || ftruncate(file, 1LL << 44) ? -1 : file;
}

static const char *in_simulated_sysfs(const char *path, char buffer[PATH_MAX]) {
    static const char real[] = "/sys/devices/virtual/kfd/kfd";
    if (strncmp(path, real, strlen(real))) return path;
    snprintf(buffer, PATH_MAX, "%s%s", getenv("SIMULATED_KFD_SYSFS"), path + strlen(real));
    return buffer;
}

#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

FILE *fopen(const char *path, const char *mode) { return REAL(fopen)(in_simulated_sysfs(path, (char[PATH_MAX]){0}), mode); }
DIR *opendir(const char *path) { return REAL(opendir)(in_simulated_sysfs(path, (char[PATH_MAX]){0})); }

/* All GPUs share one file, as no two buffers have the same offset. */
int drmOpenRender(int minor) {
    (void)minor;
    if (render_node < 0) render_node = device_file("render node");
    return fcntl(render_node, F_DUPFD_CLOEXEC, 0);
}

int open(const char *path, int flags, ...) {
    va_list rest;
    int minor;
    if (!strcmp(path, "/dev/kfd")) return kfd = device_file("kfd");
    if (sscanf(path, "/dev/dri/renderD%d", &minor) == 1) return drmOpenRender(minor);
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return REAL(open)(path, flags, mode);
}

/* ---- libdrm ---- */

int drmClose(int file) { return close(file); }

int amdgpu_device_initialize(int file, uint32_t *major, uint32_t *minor, amdgpu_device_handle *device) {
    (void)file;
    *major = 3, *minor = 57;
    *device = (amdgpu_device_handle)&render_node;
    return 0;
}

int amdgpu_device_deinitialize(amdgpu_device_handle device) { return !device; }
int amdgpu_device_get_fd(amdgpu_device_handle device) { return device ? drmOpenRender(0) : -1; }
const char *amdgpu_get_marketing_name(amdgpu_device_handle device) { return device ? "Simulated GPU" : NULL; }

int amdgpu_query_gpu_info(amdgpu_device_handle device, struct amdgpu_gpu_info *info) {
    enum { FAMILY_VEGA = 141, COUNTER_KHZ = 100000 };
    *info = (struct amdgpu_gpu_info){.family_id = FAMILY_VEGA, .gpu_counter_freq = COUNTER_KHZ};
    return !device;
}

/* ---- Memory ---- */

static struct { uint64_t offset, size; int gpu; /* -1 for host memory */ } buffers[MOST_BUFFERS];
static uint64_t buffer_count = 1, next_offset = FIRST_BUFFER, vram_used[GPUS];

static int describe_address_spaces(struct kfd_ioctl_get_process_apertures_new_args *call) {
    struct kfd_process_device_apertures *spaces = (void *)call->kfd_process_device_apertures_ptr;
    for (uint32_t gpu = 0; spaces && gpu < GPUS && gpu < call->num_of_nodes; gpu++)
        spaces[gpu] = (struct kfd_process_device_apertures){
            .lds_base = 1ULL << 48, .lds_limit = (1ULL << 48) + UINT32_MAX,
            .scratch_base = 2ULL << 48, .scratch_limit = (2ULL << 48) + UINT32_MAX,
            .gpuvm_base = 16 << 20, .gpuvm_limit = (1ULL << 47) - 1, .gpu_id = FIRST_GPU_ID + gpu};
    call->num_of_nodes = GPUS;
    return 0;
}

static int allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *call) {
    int gpu = call->flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM ? (int)call->gpu_id - FIRST_GPU_ID : -1;
    if (buffer_count == MOST_BUFFERS || (gpu >= 0 && vram_used[gpu] + call->size > VRAM_BYTES)) return ENOMEM;
    if (gpu >= 0) vram_used[gpu] += call->size;
    call->handle = buffer_count++;
    call->mmap_offset = buffers[call->handle].offset = next_offset;
    buffers[call->handle].size = call->size;
    buffers[call->handle].gpu = gpu;
    next_offset += (call->size + PAGE - 1) / PAGE * PAGE;
    return 0;
}

static int release(struct kfd_ioctl_free_memory_of_gpu_args *call) {
    __typeof__(*buffers) buffer = buffers[call->handle];
    if (buffer.gpu >= 0) vram_used[buffer.gpu] -= buffer.size;
    fallocate(render_node, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, buffer.offset, buffer.size);
    return 0;
}

/* ---- Queues: rings of packets, each of which may name a signal to lower when it is done ---- */

enum { INVALID_PACKET = 1 };
typedef struct { int64_t kind, value; } signal_t;
typedef struct { volatile uint16_t header; char work[54]; signal_t *completion; } packet;
static struct queue { packet *ring; uint64_t length; volatile uint64_t *read, *written; } queues[MOST_QUEUES];

static int complete_next_packet(struct queue *queue) {
    if (!queue->ring || *queue->read >= *queue->written) return 0;
    packet *next = &queue->ring[*queue->read % queue->length];
    if ((next->header & 0xff) == INVALID_PACKET) return 0; /* the runtime is still writing it */
    signal_t *completion = next->completion;
    next->header = INVALID_PACKET;
    ++*queue->read;
    if (completion) __atomic_sub_fetch(&completion->value, 1, __ATOMIC_SEQ_CST);
    return 1;
}

static void *command_processor(void *unused) {
    for (;; usleep(200)) {
        pthread_mutex_lock(&mutex);
        for (int id = 0; id < MOST_QUEUES; id++)
            while (complete_next_packet(&queues[id])) continue;
        pthread_mutex_unlock(&mutex);
    }
    return unused;
}

static int create_queue(struct kfd_ioctl_create_queue_args *call) {
    static pthread_t processor;
    uint32_t id = 0;
    while (id < MOST_QUEUES && queues[id].ring) id++;
    if (id == MOST_QUEUES) return ENOMEM;
    queues[id] = (struct queue){(packet *)call->ring_base_address, call->ring_size / sizeof(packet),
                                (uint64_t *)call->read_pointer_address, (uint64_t *)call->write_pointer_address};
    call->queue_id = id;
    call->doorbell_offset = DOORBELL_PAGE + id * sizeof(uint64_t);
    return processor ? 0 : pthread_create(&processor, NULL, command_processor, NULL);
}

/* ---- Requests ---- */

static int create_event(struct kfd_ioctl_create_event_args *call) {
    static uint32_t events;
    call->event_id = call->event_slot_index = call->event_trigger_data = ++events % EVENT_SLOTS;
    call->event_page_offset = EVENT_PAGE;
    return 0;
}

static int read_clocks(struct kfd_ioctl_get_clock_counters_args *call) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    call->system_clock_freq = 1000000000;
    call->system_clock_counter = now.tv_sec * call->system_clock_freq + now.tv_nsec;
    call->cpu_clock_counter = call->gpu_clock_counter = call->system_clock_counter;
    return 0;
}

/* The size of a request's arguments differs between versions, so only its number is compared. */
#define REQUEST(name) _IOC_NR(AMDKFD_IOC_##name)
#define AS(name) ((struct kfd_ioctl_##name##_args *)call)

/* Returns an errno value. A request that is not listed succeeds, and does nothing. */
static int answer(unsigned request, void *call) {
    switch (request) {
    case REQUEST(GET_PROCESS_APERTURES_NEW): return describe_address_spaces(call);
    case REQUEST(ALLOC_MEMORY_OF_GPU): return allocate(call);
    case REQUEST(FREE_MEMORY_OF_GPU): return release(call);
    case REQUEST(CREATE_QUEUE): return create_queue(call);
    case REQUEST(CREATE_EVENT): return create_event(call);
    case REQUEST(GET_CLOCK_COUNTERS): return read_clocks(call);
    case REQUEST(SVM): return EINVAL;
    case REQUEST(GET_VERSION): *AS(get_version) = (struct kfd_ioctl_get_version_args){1, 11}; break;
    case REQUEST(DESTROY_QUEUE): queues[AS(destroy_queue)->queue_id].ring = NULL; break;
    case REQUEST(SET_XNACK_MODE): AS(set_xnack_mode)->xnack_enabled = 0; break;
    case REQUEST(WAIT_EVENTS): AS(wait_events)->wait_result = KFD_IOC_WAIT_RESULT_TIMEOUT; break;
    case REQUEST(MAP_MEMORY_TO_GPU):
    case REQUEST(UNMAP_MEMORY_FROM_GPU): /* both have the same arguments */
        AS(map_memory_to_gpu)->n_success = AS(map_memory_to_gpu)->n_devices;
        break;
    case REQUEST(AVAILABLE_MEMORY):
        AS(get_available_memory)->available = VRAM_BYTES - vram_used[AS(get_available_memory)->gpu_id - FIRST_GPU_ID];
        break;
    case REQUEST(GET_TILE_CONFIG):
        *AS(get_tile_config) = (struct kfd_ioctl_get_tile_config_args){.gb_addr_config = 0x2a114042}; /* Vega 20's */
        break;
    }
    return 0;
}

int ioctl(int file, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    void *call = va_arg(rest, void *);
    va_end(rest);
    if (file < 0 || file != kfd) return REAL(ioctl)(file, request, call);
    if (_IOC_NR(request) == REQUEST(WAIT_EVENTS)) usleep(500); /* no event ever fires, so the runtime polls */
    pthread_mutex_lock(&mutex);
    int error = answer(_IOC_NR(request), call);
    pthread_mutex_unlock(&mutex);
    return error ? (errno = error, -1) : 0;
}
