/* A stand-in for libcuda.so.1: enough to make a context and to name its GPU.
 * Like the real one, it reads CUDA_VISIBLE_DEVICES once, in cuInit.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { INVALID_CONTEXT = 201, NOT_SUPPORTED = 801 };
enum { MOST_DEVICES = 16, FIRST_CONTEXT = 0x1000, VERSION = 12090, UUID_SIZE = 16 };

static int device_count = -1;
static int physical[MOST_DEVICES];
static __thread uintptr_t current;

int cuInit(unsigned flags) {
    if (device_count < 0) {
        const char *visible = getenv("CUDA_VISIBLE_DEVICES");
        char *names = strdup(visible ? visible : "0,1");
        device_count = 0;
        /* An index and a stand-in's UUID both end in the GPU's number. */
        for (char *name = strtok(names, ","); name && device_count < MOST_DEVICES; name = strtok(NULL, ","))
            physical[device_count++] = name[strlen(name) - 1] - '0';
        free(names);
    }
    return device_count ? SUCCESS : NO_DEVICE;
}

int cuDriverGetVersion(int *version) {
    *version = VERSION;
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    *count = device_count;
    return device_count < 0 ? NOT_INITIALIZED : SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < device_count ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, 0, UUID_SIZE);
    uuid[UUID_SIZE - 1] = physical[device];
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) {
    *context = FIRST_CONTEXT + device;
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease(int device) { return SUCCESS; }

int cuCtxSetCurrent(uintptr_t context) {
    current = context;
    return SUCCESS;
}

int cuCtxGetCurrent(uintptr_t *context) {
    *context = current;
    return device_count < 0 ? NOT_INITIALIZED : SUCCESS;
}

int cuCtxGetDevice(int *device) {
    *device = current - FIRST_CONTEXT;
    return current ? SUCCESS : INVALID_CONTEXT;
}

int cuGetErrorName(int error, const char **name) {
    *name = "CUDA_ERROR_STAND_IN";
    return SUCCESS;
}

int cuGetErrorString(int error, const char **words) { return cuGetErrorName(error, words); }

static int not_supported(void) { return NOT_SUPPORTED; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found);

int cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}

#define ENTRY(function) {#function, function}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    const struct {
        const char *name;
        void *function;
    } table[] = {
        ENTRY(cuInit),
        ENTRY(cuDriverGetVersion),
        ENTRY(cuDeviceGetCount),
        ENTRY(cuDeviceGet),
        ENTRY(cuDevicePrimaryCtxRetain),
        ENTRY(cuDevicePrimaryCtxRelease),
        ENTRY(cuCtxSetCurrent),
        ENTRY(cuCtxGetCurrent),
        ENTRY(cuCtxGetDevice),
        ENTRY(cuGetErrorName),
        ENTRY(cuGetErrorString),
        {"cuGetProcAddress", version >= 12000 ? (void *)cuGetProcAddress_v2 : (void *)cuGetProcAddress},
    };
    *function = not_supported;
    for (size_t row = 0; row < sizeof table / sizeof *table; row++)
        if (strcmp(name, table[row].name) == 0) *function = table[row].function;
    if (found) *found = 0;
    return SUCCESS;
}
