#include "device.h"

#include <cuda.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "visible.h"

struct block {
    char *start;
    size_t bytes;
    int ordinal;
    int64_t generation;
};

__thread int device_current;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *blocks; /* A tsearch tree of struct block. */
static bool forked_with_context;

/* Taken at CUDA's first use, and again after each reset of the account. */
static struct view {
    int64_t generation;
    int count;
    int gpus[MAX_GPUS];
    bool has_context[MAX_GPUS];
} view;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void unlock_in_child(void) {
    for (int i = 0; i < view.count; i++) forked_with_context |= view.has_context[i];
    unlock();
}

__attribute__((constructor(102))) static void guard_forks(void) {
    pthread_atfork(lock, unlock, unlock_in_child);
}

/* Brings the view up to date and checks an ordinal against it. The caller holds the mutex. */
static enum status check(int ordinal) {
    if (forked_with_context) return NOT_INITIALIZED;
    struct account *account = account_default();
    if (!account) return NO_DEVICE;
    if (view.generation != account_generation(account)) {
        view = (struct view){.generation = account_generation(account)};
        view.count = visible_gpus(account_machine(account), view.gpus);
    }
    if (view.count == 0) return NO_DEVICE;
    return ordinal >= 0 && ordinal < view.count ? OK : INVALID_DEVICE;
}

static const struct gpu *gpu_at(int ordinal) {
    return &account_machine(account_default())->gpus[view.gpus[ordinal]];
}

static enum status ensure_context(int ordinal) {
    TRY(check(ordinal));
    if (view.has_context[ordinal]) return OK;
    TRY(account_join(account_default(), view.gpus[ordinal], gpu_at(ordinal)->context_bytes));
    view.has_context[ordinal] = true;
    return OK;
}

enum status device_count(int *count) {
    lock();
    enum status status = check(0);
    *count = status == OK ? view.count : 0;
    unlock();
    return status;
}

enum status device_describe(int ordinal, const struct gpu **gpu) {
    lock();
    enum status status = check(ordinal);
    if (status == OK) *gpu = gpu_at(ordinal);
    unlock();
    return status;
}

/* The driver and the runtime number their attributes alike. Those not listed are 0. */
enum status device_attribute(int ordinal, int attribute, int *value) {
    const struct gpu *gpu;
    TRY(device_describe(ordinal, &gpu));
    const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 7,
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = 5,
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 40,
        [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024,
        [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
        [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = 1,
        [CU_DEVICE_ATTRIBUTE_INTEGRATED] = gpu->unified,
        [CU_DEVICE_ATTRIBUTE_COMPUTE_MODE] = gpu->exclusive ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : 0,
    };
    if (attribute < 0 || attribute >= CU_DEVICE_ATTRIBUTE_MAX) return INVALID_VALUE;
    *value = values[attribute];
    return OK;
}

bool device_has_context(int ordinal) {
    lock();
    bool has_context = check(ordinal) == OK && view.has_context[ordinal];
    unlock();
    return has_context;
}

int device_driver_version(void) {
    struct account *account = account_default();
    return account ? account_machine(account)->cuda_version : 0;
}

void device_uuid_bytes(const struct gpu *gpu, char bytes[16]) {
    const char *text = gpu->uuid + strlen("GPU-");
    for (int i = 0; i < 16; i++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", (unsigned char *)&bytes[i]);
    }
}

enum status device_open(int ordinal) {
    lock();
    enum status status = ensure_context(ordinal);
    unlock();
    return status;
}

enum status device_memory(int ordinal, size_t *free_bytes, size_t *total_bytes) {
    lock();
    enum status status = ensure_context(ordinal);
    if (status == OK) {
        struct usage usage;
        account_usage(account_default(), view.gpus[ordinal], &usage);
        *free_bytes = usage.free_bytes;
        *total_bytes = usage.free_bytes + usage.used_bytes;
    }
    unlock();
    return status;
}

/* Blocks that overlap are equal, so a one-byte key finds the block around any pointer. */
static int compare_blocks(const void *left, const void *right) {
    const struct block *a = left, *b = right;
    return a->start + a->bytes <= b->start ? -1 : b->start + b->bytes <= a->start;
}

static struct block *find_block(const void *pointer) {
    struct block key = {.start = (char *)pointer, .bytes = 1};
    struct block **found = tfind(&key, &blocks, compare_blocks);
    return found ? *found : NULL;
}

int device_of_pointer(const void *pointer) {
    lock();
    struct block *block = find_block(pointer);
    int ordinal = block ? block->ordinal : -1;
    unlock();
    return ordinal;
}

static enum status allocate(int ordinal, void **pointer, size_t bytes) {
    *pointer = NULL;
    TRY(ensure_context(ordinal));
    if (bytes == 0) return OK;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY; /* Of address space: the card refused nothing. */
    enum status status = account_charge(account_default(), view.gpus[ordinal], bytes);
    if (status != OK) {
        munmap(start, bytes);
        return status;
    }
    struct block *block = malloc(sizeof *block);
    *block = (struct block){start, bytes, ordinal, view.generation};
    tsearch(block, &blocks, compare_blocks);
    *pointer = start;
    return OK;
}

enum status device_malloc(int ordinal, void **pointer, size_t bytes) {
    lock();
    enum status status = allocate(ordinal, pointer, bytes);
    unlock();
    return status;
}

static enum status release(void *pointer) {
    if (forked_with_context) return NOT_INITIALIZED;
    struct block *block = find_block(pointer);
    if (!block || block->start != pointer) return INVALID_VALUE;
    if (block->generation == account_generation(account_default()))
        account_charge(account_default(), view.gpus[block->ordinal], -(int64_t)block->bytes);
    munmap(block->start, block->bytes);
    tdelete(block, &blocks, compare_blocks);
    free(block);
    return OK;
}

enum status device_free(void *pointer) {
    lock();
    enum status status = release(pointer);
    unlock();
    return status;
}

/* Whole pages are zeroed by dropping them, so that gigabytes of zeros cost no RAM. */
enum status device_memset(int ordinal, void *pointer, int value, size_t bytes) {
    TRY(device_open(ordinal));
    size_t page = getpagesize();
    char *start = pointer;
    if (value == 0 && bytes >= 2 * page && device_of_pointer(pointer) >= 0) {
        size_t head = -(uintptr_t)start % page, body = (bytes - head) / page * page;
        memset(start, 0, head);
        if (madvise(start + head, body, MADV_DONTNEED) != 0) return INVALID_VALUE;
        start += head + body;
        bytes -= head + body;
    }
    memset(start, value, bytes);
    return OK;
}
