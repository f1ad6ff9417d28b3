/* libcuda.so.1. A CUdevice is its ordinal, and only primary contexts exist. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "errors.h"
#include "pool.h"
#include "queue.h"

/* The header renames these to their _v2 forms; the library exports both. */
#undef cuDeviceGetUuid
#undef cuGetProcAddress

/* Errors and versions */

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = find_error(error)->driver_name;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = find_error(error)->text;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = device_driver_version();
    return CUDA_SUCCESS;
}

/* Devices. Unlike the runtime, the driver answers nothing about them until CUDA has started. */

CUresult cuInit(unsigned flags) {
    int count;
    return (CUresult)device_count(&count);
}

CUresult cuDeviceGetCount(int *count) {
    TRY(device_started());
    return (CUresult)device_count(count);
}

static enum status describe(CUdevice device, const struct gpu **gpu) {
    TRY(device_started());
    return device_describe(device, gpu);
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    const struct gpu *gpu;
    TRY(describe(ordinal, &gpu));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    const struct gpu *gpu;
    TRY(describe(device, &gpu));
    snprintf(name, length, "%s", gpu->name);
    return CUDA_SUCCESS;
}

/* For a MIG slice the first version gives the card's UUID, and the second the slice's. */
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    const struct gpu *gpu;
    TRY(describe(device, &gpu));
    if (gpu->parent >= 0) gpu = &account_machine(account_default())->gpus[gpu->parent];
    device_uuid_bytes(gpu, uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
    const struct gpu *gpu;
    TRY(describe(device, &gpu));
    device_uuid_bytes(gpu, uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    const struct gpu *gpu;
    TRY(describe(device, &gpu));
    *bytes = gpu->total_bytes - gpu->reserved_bytes;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    TRY(device_started());
    return (CUresult)device_attribute(device, attribute, value);
}

/* Contexts. Each lasts until its process ends. */

static CUcontext context_of(CUdevice device) { return (CUcontext)(intptr_t)(device + 1); }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    TRY(device_started());
    TRY(device_open(device));
    *context = context_of(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    TRY(device_started());
    *flags = 0;
    *active = device_has_context(device);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    TRY(device_started());
    *context = device_has_context(device_current) ? context_of(device_current) : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    TRY(device_started());
    device_current = context ? (intptr_t)context - 1 : 0;
    return CUDA_SUCCESS;
}

/* There is no stack: a thread's context stays current. */
CUresult cuCtxPushCurrent_v2(CUcontext context) { return cuCtxSetCurrent(context); }
CUresult cuCtxPopCurrent_v2(CUcontext *context) { return cuCtxGetCurrent(context); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    *mode = queue_exchange_capture_mode(*mode);
    return CUDA_SUCCESS;
}

static CUresult check_context(void) {
    TRY(device_started());
    return device_has_context(device_current) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    TRY(check_context());
    *device = device_current;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) { return cuCtxGetDevice(device); }

CUresult cuCtxSynchronize(void) {
    TRY(check_context());
    TRY(queue_finish());
    pool_settle_all(true);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize_v2(CUcontext context) { return cuCtxSynchronize(); }

CUresult cuStreamSynchronize(CUstream stream) {
    TRY(check_context());
    TRY(queue_finish());
    pool_settle_all(false);
    return CUDA_SUCCESS;
}

/* Memory */

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    TRY(check_context());
    return (CUresult)device_memory(device_current, free_bytes, total_bytes);
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes) {
    TRY(check_context());
    return (CUresult)device_malloc(device_current, (void **)pointer, bytes);
}

CUresult cuMemFree_v2(CUdeviceptr pointer) {
    TRY(check_context());
    TRY(queue_before_free());
    return (CUresult)device_free((void *)pointer);
}

/* Pools */

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    TRY(check_context());
    if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
        properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    return (CUresult)pool_create(properties->location.id, (struct pool **)pool);
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) { return (CUresult)pool_destroy((struct pool *)pool); }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
    TRY(check_context());
    return (CUresult)pool_malloc((struct pool *)pool, (void **)pointer, bytes);
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
    TRY(check_context());
    return (CUresult)pool_free((void *)pointer);
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep_bytes) {
    return (CUresult)pool_trim((struct pool *)pool, keep_bytes);
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    return (CUresult)pool_get((struct pool *)pool, attribute, value);
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    return (CUresult)pool_set((struct pool *)pool, attribute, value);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    if (attribute != CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) return CUDA_ERROR_NOT_SUPPORTED;
    *(struct pool **)value = pool_of_pointer((void *)pointer);
    return CUDA_SUCCESS;
}

/* Virtual memory. Reserved addresses work at once, and a handle is a block that nothing uses. */

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    *start = (CUdeviceptr)device_map(bytes);
    return *start ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
    return munmap((void *)start, bytes) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    return (CUresult)device_malloc(properties->location.id, (void **)handle, bytes);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    return (CUresult)device_free((void *)handle);
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) { return CUDA_SUCCESS; }

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc *access,
                        size_t count) {
    return CUDA_SUCCESS;
}

/* Checkpoints. Only the account changes: the bytes stay in place, and a lock stops no call. */

CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs *args) { return CUDA_SUCCESS; }
CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs *args) { return CUDA_SUCCESS; }

CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs *args) {
    return (CUresult)account_move(account_default(), pid, true);
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs *args) {
    TRY(device_started());
    return (CUresult)account_move(account_default(), pid, false);
}

/* Entry points. A name resolves to its newest version, whatever version is asked for. The one
 * exception is cuGetProcAddress itself, which CUDA 11's runtime calls with four arguments. */

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *result) {
    static const char *const suffixes[] = {"_v4", "_v3", "_v2", ""};
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    bool four_arguments = version < 12000 && strcmp(name, "cuGetProcAddress") == 0;
    *function = four_arguments ? dlsym(self, name) : NULL;
    for (size_t i = 0; !*function && i < sizeof suffixes / sizeof *suffixes; i++) {
        char symbol[128];
        snprintf(symbol, sizeof symbol, "%s%s", name, suffixes[i]);
        *function = dlsym(self, symbol);
    }
    dlclose(self);
    if (result)
        *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags) {
    cuGetProcAddress_v2(name, function, version, flags, NULL);
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
