/* As much of NVML as hpckit, Dask, dask-cuda and UCXX ask for. It has 8 GPUs of 16 GiB, each next to every CPU.

   MOCK_NVML_INIT=code       what nvmlInit gives
   MOCK_NVML_QUERY=gpu:code  what every query about that GPU gives
   MOCK_NVML_ECC=gpu:count   its uncorrected memory errors
   MOCK_NVML_HANG=gpu:1      its queries never return */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GPUS = 8, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

/* A handle is the GPU's index plus one. */
typedef long Handle;

static int setting(const char *name, Handle handle) {
    int gpu, value;
    const char *text = getenv(name);
    return text && sscanf(text, "%d:%d", &gpu, &value) == 2 && gpu == handle - 1 ? value : 0;
}

static int query(Handle handle) {
    while (setting("MOCK_NVML_HANG", handle)) pause();
    return setting("MOCK_NVML_QUERY", handle);
}

int nvmlInitWithFlags(unsigned flags) {
    const char *code = getenv("MOCK_NVML_INIT");
    return code ? atoi(code) : 0;
}

int nvmlShutdown(void) { return 0; }

const char *nvmlErrorString(int code) { return "a mock error"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = GPUS;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    *handle = index + 1;
    return index < GPUS ? 0 : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(Handle handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%ld", handle - 1);
    return query(handle);
}

int nvmlDeviceGetName(Handle handle, char *name, unsigned size) {
    snprintf(name, size, "Mock GPU");
    return query(handle);
}

int nvmlDeviceGetMemoryInfo(Handle handle, unsigned long long total_free_used[3]) {
    total_free_used[0] = total_free_used[1] = 16ULL << 30;
    total_free_used[2] = 0;
    return query(handle);
}

int nvmlDeviceGetBAR1MemoryInfo(Handle handle, unsigned long long total_free_used[3]) {
    return nvmlDeviceGetMemoryInfo(handle, total_free_used);
}

int nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
    *major = 9;
    *minor = 0;
    return query(handle);
}

int nvmlDeviceGetUtilizationRates(Handle handle, unsigned gpu_and_memory[2]) {
    gpu_and_memory[0] = gpu_and_memory[1] = 0;
    return query(handle);
}

int nvmlDeviceGetTemperature(Handle handle, int sensor, unsigned *degrees) {
    *degrees = 40;
    return query(handle);
}

int nvmlDeviceGetPowerUsage(Handle handle, unsigned *milliwatts) {
    *milliwatts = 60000;
    return query(handle);
}

int nvmlDeviceGetTotalEccErrors(Handle handle, int kind, int counter, unsigned long long *count) {
    *count = setting("MOCK_NVML_ECC", handle);
    return query(handle);
}

int nvmlDeviceGetCpuAffinity(Handle handle, unsigned words, unsigned long *mask) {
    memset(mask, 0xff, words * sizeof *mask);
    return query(handle);
}

int nvmlDeviceGetMigMode(Handle handle, unsigned *current, unsigned *pending) { return NOT_SUPPORTED; }

int nvmlDeviceGetComputeRunningProcesses_v2(Handle handle, unsigned *count, void *processes) {
    *count = 0;
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned *count, void *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v2(handle, count, processes);
}
