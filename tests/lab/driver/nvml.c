/* A stand-in for libnvidia-ml.so.1, steered by variables:
 *   STANDIN_GPUS       how many GPUs of 16 GiB there are (2)
 *   STANDIN_CPUS       one digit per GPU: the CPU that it is near (all of them)
 *   STANDIN_NVLINK     if set, the GPUs are linked
 *   STANDIN_EXCLUSIVE  if set, they are in exclusive-process mode
 *   STANDIN_MIG        if set, a whole GPU refuses to give its memory, as a MIG parent does to ordinary users
 *   STANDIN_UNIFIED    if set, no GPU has a memory size, as on GB10
 *   STANDIN_COUNT_USE  if set, the memory in use is counted; else it is given as 0
 *   STANDIN_USE        the percentage of the time in which a GPU is in use (25)
 *   STANDIN_LOST       HOST:INDEX, a GPU that has fallen off the bus
 * GPU i has the UUID GPU-00000000-0000-0000-0000-00000000000i, and one MIG slice of 2 GiB named MIG-<same>.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "memory.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, GPU_IS_LOST = 15 };
enum { UUID_LENGTH = 40, UUID_LAST_GROUP = 28, EXCLUSIVE_PROCESS = 3 };

/* A handle is the GPU's index plus one, with a flag for a slice. */
typedef uintptr_t Handle;
enum { SLICE = 0x100 };

static unsigned index_of(Handle handle) { return (handle & ~SLICE) - 1; }

static unsigned gpu_count(void) {
    const char *count = getenv("STANDIN_GPUS");
    return count ? atoi(count) : 2;
}

static int is_lost(unsigned index) {
    const char *lost = getenv("STANDIN_LOST");
    char host[64], name[80];
    gethostname(host, sizeof host);
    snprintf(name, sizeof name, "%s:%u", host, index);
    return lost && strcmp(lost, name) == 0;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int error) { return "stand-in NVML error"; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    snprintf(version, size, "575.0");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = gpu_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    if (is_lost(index)) return GPU_IS_LOST;
    *handle = index + 1;
    return index < gpu_count() ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *handle) {
    if (strlen(uuid) != UUID_LENGTH) return NOT_FOUND;
    unsigned index = atoi(uuid + UUID_LAST_GROUP);
    *handle = (index + 1) | (strncmp(uuid, "MIG-", 4) == 0 ? SLICE : 0);
    return index < gpu_count() ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetIndex(Handle handle, unsigned *index) {
    *index = index_of(handle);
    return SUCCESS;
}

int nvmlDeviceGetUUID(Handle handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "%s-00000000-0000-0000-0000-%012u", handle & SLICE ? "MIG" : "GPU", index_of(handle));
    return SUCCESS;
}

int nvmlDeviceGetName(Handle handle, char *name, unsigned size) {
    snprintf(name, size, "Stand-in GPU");
    return SUCCESS;
}

typedef struct {
    uint64_t total, free, used;
} Memory;

int nvmlDeviceGetMemoryInfo(Handle handle, Memory *memory) {
    if (getenv("STANDIN_UNIFIED")) return NOT_SUPPORTED;
    if (getenv("STANDIN_MIG") && !(handle & SLICE)) return NO_PERMISSION;
    memory->total = handle & SLICE ? GPU_MEMORY / 8 : GPU_MEMORY;
    /* Dask asks for this twice a second, and counting is slow. */
    memory->used = getenv("STANDIN_COUNT_USE") ? memory_in_use(index_of(handle)) : 0;
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Handle handle, unsigned rates[2]) {
    rates[0] = getenv("STANDIN_USE") ? atoi(getenv("STANDIN_USE")) : 25;
    rates[1] = 0;
    return SUCCESS;
}

int nvmlDeviceIsMigDeviceHandle(Handle handle, unsigned *is_slice) {
    *is_slice = (handle & SLICE) != 0;
    return SUCCESS;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle slice, Handle *whole) {
    *whole = slice & ~SLICE;
    return SUCCESS;
}

int nvmlDeviceGetCpuAffinity(Handle handle, unsigned words, unsigned long *mask) {
    const char *near = getenv("STANDIN_CPUS");
    memset(mask, near ? 0 : 0xff, words * sizeof *mask);
    if (near) mask[0] = 1UL << (near[index_of(handle)] - '0');
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(Handle handle, unsigned link, unsigned *up) {
    *up = 1;
    return getenv("STANDIN_NVLINK") ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeMode(Handle handle, int *mode) {
    *mode = getenv("STANDIN_EXCLUSIVE") ? EXCLUSIVE_PROCESS : 0;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned *count, void *processes) {
    *count = 0;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v2(Handle handle, unsigned *count, void *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v3(handle, count, processes);
}

int nvmlDeviceGetBAR1MemoryInfo(Handle handle, void *memory) { return NOT_SUPPORTED; }
int nvmlDeviceGetMigMode(Handle handle, unsigned *current, unsigned *pending) { return NOT_SUPPORTED; }
int nvmlDeviceGetFieldValues(Handle handle, int count, void *values) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfo(Handle handle, void *fabric) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(Handle handle, void *fabric) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(Handle handle, unsigned link, void *bus) { return NOT_SUPPORTED; }
int nvmlDeviceGetPciInfo_v3(Handle handle, void *bus) { return NOT_SUPPORTED; }
