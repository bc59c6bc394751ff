/* A stand-in for libcuda.so.1, with contexts, device memory and IPC, and no kernels.
 *
 * A device pointer is a PROT_NONE view of a memfd, so host code that touches it faults, as on a real GPU. Copies go
 * through a second view. An IPC handle is the memfd's path in /proc. All work is done at once, so streams and events
 * are empty.
 *
 *   STANDIN_TRACE    a file that gets a line for each context, allocation, large copy and opened IPC handle
 *   STANDIN_APART    if set, no GPU can read another's memory, as where neither NVLink nor PCIe allows it
 *   STANDIN_CORRUPT  if set, a large copy from one device buffer to another changes a byte
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "memory.h"

/* The values are those of cuda.h. */
enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100 };
enum { INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_SUPPORTED = 801 };
enum { DEVICE_PCI_BUS = 33, DEVICE_UNIFIED_ADDRESSING = 41, DEVICE_CAPABILITY_MAJOR = 75 };
enum { POINTER_CONTEXT = 1, POINTER_MEMORY_TYPE = 2, POINTER_BUFFER_ID = 7, POINTER_DEVICE = 9 };
enum { POINTER_IPC_CAPABLE = 10, POINTER_START = 11, POINTER_SIZE = 12, POINTER_HANDLE_TYPES = 14, POINTER_POOL = 17 };
enum { MEMORY_TYPE_DEVICE = 2, UUID_SIZE = 16, VERSION = 12090 };

enum { MOST_DEVICES = 16, MOST_NESTED_CONTEXTS = 32, FIRST_CONTEXT = 0x1000, LARGE_COPY = 4096 };
#define LARGE_ALLOCATION (512UL << 20)

typedef uintptr_t Context; /* FIRST_CONTEXT plus the device */
typedef void *Stream, *Event;
typedef struct {
    char host[32], path[32]; /* the lab's hosts share a kernel, so UCX takes them for one machine */
} IpcHandle;

static void trace(const char *format, ...) {
    const char *path = getenv("STANDIN_TRACE");
    if (!path) return;
    char line[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    dprintf(file, "%d %s\n", getpid(), line);
    close(file);
}

/* Devices */

static pid_t owner; /* a process forked after cuInit cannot use the driver */
static int device_count;
static int physical[MOST_DEVICES];

static int started(void) { return owner == getpid(); }

/* Like the real one, it reads CUDA_VISIBLE_DEVICES once. The last digit of an index or a UUID names the GPU. */
int cuInit(unsigned flags) {
    if (!owner) {
        const char *visible = getenv("CUDA_VISIBLE_DEVICES");
        char *names = strdup(visible ? visible : "0,1"), *rest;
        for (char *name = strtok_r(names, ",", &rest); name; name = strtok_r(NULL, ",", &rest))
            physical[device_count++] = name[strlen(name) - 1] - '0';
        free(names);
        owner = getpid();
    }
    if (!started()) return NOT_INITIALIZED;
    return device_count ? SUCCESS : NO_DEVICE;
}

int cuDriverGetVersion(int *version) {
    *version = VERSION;
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    *count = device_count;
    return started() ? SUCCESS : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int index) {
    if (!started()) return NOT_INITIALIZED;
    *device = index;
    return index >= 0 && index < device_count ? SUCCESS : INVALID_DEVICE;
}

/* It begins with the host's name, as UCX remembers by UUID which GPUs it cannot reach. */
int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, 0, UUID_SIZE);
    gethostname(uuid, UUID_SIZE - 1);
    uuid[UUID_SIZE - 1] = physical[device];
    return SUCCESS;
}

int cuDeviceGetUuid(char *uuid, int device) { return cuDeviceGetUuid_v2(uuid, device); }

int cuDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = device != peer && peer < device_count && !getenv("STANDIN_APART");
    return SUCCESS;
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Stand-in GPU");
    return SUCCESS;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    *bytes = GPU_MEMORY;
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case DEVICE_PCI_BUS: *value = 0x10 + physical[device]; break;
    case DEVICE_CAPABILITY_MAJOR: *value = 9; break;
    case DEVICE_UNIFIED_ADDRESSING: *value = 1; break;
    default: *value = 0;
    }
    return SUCCESS;
}

/* Contexts */

static int has_context[MOST_DEVICES];
static __thread Context contexts[MOST_NESTED_CONTEXTS];
static __thread int depth;

static Context current(void) { return contexts[depth]; }
static int current_device(void) { return current() - FIRST_CONTEXT; }

int cuDevicePrimaryCtxRetain(Context *context, int device) {
    if (!started()) return NOT_INITIALIZED;
    if (device < 0 || device >= device_count) return INVALID_DEVICE;
    if (!has_context[device]) trace("context gpu=%d", physical[device]);
    has_context[device] = 1;
    *context = FIRST_CONTEXT + device;
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    if (!started()) return NOT_INITIALIZED;
    *flags = 0;
    *active = has_context[device];
    return SUCCESS;
}

int cuCtxSetCurrent(Context context) {
    contexts[depth] = context;
    return SUCCESS;
}

int cuCtxGetCurrent(Context *context) {
    *context = current();
    return started() ? SUCCESS : NOT_INITIALIZED;
}

int cuCtxPushCurrent_v2(Context context) {
    contexts[++depth] = context;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(Context *context) {
    if (context) *context = current();
    contexts[depth] = 0;
    if (depth) depth--;
    return SUCCESS;
}

int cuCtxGetDevice(int *device) {
    if (!started()) return NOT_INITIALIZED;
    *device = current_device();
    return current() ? SUCCESS : INVALID_CONTEXT;
}

int cuCtxGetId(Context context, unsigned long long *id) {
    *id = context ? context : current();
    return *id ? SUCCESS : INVALID_CONTEXT;
}

/* Memory */

typedef struct {
    char *start, *host_view;
    size_t size; /* 0 if the entry is free */
    int file, device;
    unsigned long id;
} Block;

static Block blocks[MOST_BLOCKS], *blocks_end = blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static Block *block_of(const char *pointer) {
    for (Block *block = blocks; block < blocks_end; block++)
        if (pointer >= block->start && pointer < block->start + block->size) return block;
    return NULL;
}

static int map_block(char **pointer, int file, size_t size) {
    static unsigned long last_id;
    pthread_mutex_lock(&blocks_lock);
    Block *block = blocks;
    while (block < blocks_end && block->size) block++;
    if (block == blocks + MOST_BLOCKS) abort();
    *pointer = mmap(NULL, size, PROT_NONE, MAP_SHARED, file, 0);
    char *host_view = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    *block = (Block){*pointer, host_view, size, file, current_device(), ++last_id};
    if (block == blocks_end) blocks_end++;
    pthread_mutex_unlock(&blocks_lock);
    return SUCCESS;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    if (!current()) return INVALID_CONTEXT;
    *total = GPU_MEMORY;
    *free = GPU_MEMORY - memory_in_use(physical[current_device()]);
    return SUCCESS;
}

int cuMemAlloc_v2(char **pointer, size_t size) {
    if (!started()) return NOT_INITIALIZED;
    if (!current()) return INVALID_CONTEXT;
    int gpu = physical[current_device()];
    /* Counting is slow, so small allocations always fit. */
    if (size >= LARGE_ALLOCATION && memory_in_use(gpu) + size > GPU_MEMORY) return OUT_OF_MEMORY;
    char name[32];
    snprintf(name, sizeof name, MEMFD_NAME, gpu);
    int file = memfd_create(name, MFD_CLOEXEC);
    if (ftruncate(file, size)) return OUT_OF_MEMORY;
    trace("alloc gpu=%d bytes=%zu", gpu, size);
    return map_block(pointer, file, size);
}

int cuMemFree_v2(char *pointer) {
    Block *block = block_of(pointer);
    if (!block) return pointer ? INVALID_VALUE : SUCCESS;
    pthread_mutex_lock(&blocks_lock);
    Block freed = *block;
    block->size = 0;
    pthread_mutex_unlock(&blocks_lock);
    munmap(freed.start, freed.size);
    munmap(freed.host_view, freed.size);
    close(freed.file);
    return SUCCESS;
}

int cuMemGetAddressRange_v2(char **start, size_t *size, char *pointer) {
    Block *block = block_of(pointer);
    if (!block) return NOT_FOUND;
    if (start) *start = block->start;
    if (size) *size = block->size;
    return SUCCESS;
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **values, char *pointer) {
    if (!started()) return NOT_INITIALIZED;
    Block *block = block_of(pointer);
    for (unsigned i = 0; i < count; i++) {
        void *value = values[i];
        switch (attributes[i]) {
        case POINTER_CONTEXT: *(Context *)value = block ? FIRST_CONTEXT + block->device : 0; break;
        case POINTER_MEMORY_TYPE: *(int *)value = block ? MEMORY_TYPE_DEVICE : 0; break;
        case POINTER_DEVICE: *(int *)value = block ? block->device : -2; break;
        case POINTER_BUFFER_ID: *(unsigned long *)value = block ? block->id : 0; break;
        case POINTER_IPC_CAPABLE: *(int *)value = block != NULL; break;
        case POINTER_START: *(char **)value = block ? block->start : NULL; break;
        case POINTER_SIZE: *(size_t *)value = block ? block->size : 0; break;
        case POINTER_HANDLE_TYPES:
        case POINTER_POOL: *(uint64_t *)value = 0; break;
        default: *(int *)value = 0;
        }
    }
    return SUCCESS;
}

int cuPointerGetAttribute(void *value, int attribute, char *pointer) {
    return block_of(pointer) ? cuPointerGetAttributes(1, &attribute, &value, pointer) : INVALID_VALUE;
}

/* Copies */

static char *reachable(char *pointer, const Block *block) {
    return block ? block->host_view + (pointer - block->start) : pointer;
}

int cuMemcpy(char *to, char *from, size_t size) {
    Block *target = block_of(to), *source = block_of(from);
    memcpy(reachable(to, target), reachable(from, source), size);
    if (size <= LARGE_COPY) return SUCCESS;
    trace("copy %c2%c bytes=%zu", source ? 'D' : 'H', target ? 'D' : 'H', size);
    if (source && target && getenv("STANDIN_CORRUPT")) reachable(to, target)[size / 2] ^= 1;
    return SUCCESS;
}

int cuMemcpyAsync(char *to, char *from, size_t size, Stream stream) { return cuMemcpy(to, from, size); }
int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t size, Stream stream) { return cuMemcpy(to, from, size); }
int cuMemcpyHtoD_v2(char *to, char *from, size_t size) { return cuMemcpy(to, from, size); }
int cuMemcpyDtoH_v2(char *to, char *from, size_t size) { return cuMemcpy(to, from, size); }

/* IPC */

int cuIpcGetMemHandle(IpcHandle *handle, char *pointer) {
    Block *block = block_of(pointer);
    if (!block) return INVALID_VALUE;
    memset(handle, 0, sizeof *handle);
    gethostname(handle->host, sizeof handle->host - 1);
    snprintf(handle->path, sizeof handle->path, "/proc/%d/fd/%d", getpid(), block->file);
    return SUCCESS;
}

int cuIpcOpenMemHandle_v2(char **pointer, IpcHandle handle, unsigned flags) {
    char host[sizeof handle.host] = "";
    gethostname(host, sizeof host - 1);
    if (strcmp(host, handle.host) || getenv("STANDIN_APART")) return INVALID_VALUE;
    int file = open(handle.path, O_RDWR | O_CLOEXEC);
    if (file < 0) return INVALID_VALUE;
    size_t size = lseek(file, 0, SEEK_END);
    trace("ipc-open bytes=%zu", size);
    return map_block(pointer, file, size);
}

int cuIpcCloseMemHandle(char *pointer) { return cuMemFree_v2(pointer); }

/* Streams and events */

int cuStreamCreate(Stream *stream, unsigned flags) {
    *stream = (Stream)0x2000;
    return SUCCESS;
}

int cuEventCreate(Event *event, unsigned flags) {
    *event = (Event)0x3000;
    return SUCCESS;
}

int cuStreamAddCallback(Stream stream, void (*callback)(Stream, int, void *), void *argument, unsigned flags) {
    callback(stream, SUCCESS, argument);
    return SUCCESS;
}

int cuLaunchHostFunc(Stream stream, void (*callback)(void *), void *argument) {
    callback(argument);
    return SUCCESS;
}

/* Calls with nothing to do, and those that UCX links against for features that are absent here */

#define SUCCEEDS(name) int name(void) { return SUCCESS; }
SUCCEEDS(cuCtxSetFlags)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuPointerSetAttribute)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamSynchronize)

#define UNSUPPORTED(name) int name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(cuGetExportTable) /* the private interface that the CUDA runtime needs, and so rmm and CuPy */
UNSUPPORTED(cuMemAddressFree)
UNSUPPORTED(cuMemAddressReserve)
UNSUPPORTED(cuMemAllocManaged)
UNSUPPORTED(cuMemCreate)
UNSUPPORTED(cuMemExportToShareableHandle)
UNSUPPORTED(cuMemGetAllocationGranularity)
UNSUPPORTED(cuMemGetAllocationPropertiesFromHandle)
UNSUPPORTED(cuMemImportFromShareableHandle)
UNSUPPORTED(cuMemMap)
UNSUPPORTED(cuMemPoolDestroy)
UNSUPPORTED(cuMemPoolExportPointer)
UNSUPPORTED(cuMemPoolExportToShareableHandle)
UNSUPPORTED(cuMemPoolImportFromShareableHandle)
UNSUPPORTED(cuMemPoolImportPointer)
UNSUPPORTED(cuMemPoolSetAccess)
UNSUPPORTED(cuMemRangeGetAttribute)
UNSUPPORTED(cuMemRelease)
UNSUPPORTED(cuMemRetainAllocationHandle)
UNSUPPORTED(cuMemSetAccess)
UNSUPPORTED(cuMemUnmap)
static UNSUPPORTED(any_other_call)

/* Errors, and finding calls by name */

int cuGetErrorName(int error, const char **name) {
    *name = error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_STAND_IN";
    return SUCCESS;
}

int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }

int cuGetProcAddress_v2(const char *name, void **call, int version, uint64_t flags, int *lookup_status) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    char newer[128];
    snprintf(newer, sizeof newer, "%s_v2", name);
    *call = dlsym(library, newer);
    if (!*call) *call = dlsym(library, name);
    if (!*call) *call = any_other_call;
    if (lookup_status) *lookup_status = SUCCESS;
    return SUCCESS;
}
