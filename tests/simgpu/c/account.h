/* The account that all processes of one simulated host share: its GPUs, and who holds what. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#define MAX_GPUS 32
#define MAX_HOLDINGS 256

/* _account.py mirrors struct gpu, struct machine and struct usage. */

/* A card or a MIG slice. */
struct gpu {
    char name[64];
    char uuid[48];
    int64_t total_bytes, reserved_bytes;
    int64_t context_bytes, context_start_bytes, unowned_bytes, page_bytes;
    int64_t return_us, allocate_us, free_us, context_us, reading_us;
    int32_t parent; /* A slice's card; -1 for a card. */
    int32_t exclusive, unified, forks_hold;
    int32_t nvml_sees_allocations, pool_trims, pool_reuses, free_waits, free_breaks_capture;
    int32_t checkpoints;
};

enum breaks { BREAKS_NEVER, BREAKS_GLOBAL, BREAKS_ALWAYS };
enum checkpoints { CHECKPOINTS_UNSUPPORTED, CHECKPOINTS_FREE, CHECKPOINTS_KEEP };
enum pids { PIDS_SHOWN, PIDS_HIDDEN, PIDS_HOST };

struct machine {
    struct gpu gpus[MAX_GPUS]; /* The cards in NVML's order, then the slices. */
    int32_t cuda_order[MAX_GPUS];
    int32_t card_count, gpu_count;
    int32_t pids, old_driver, broken_nvml, wide_records, cuda_version;
    char driver_version[32];
};

/* A card's figures include those of its slices. */
struct usage {
    int64_t used_bytes, free_bytes, peak_bytes;
    int64_t refusals; /* Of the whole host. */
    int64_t process_count; /* The living only. */
    struct {
        int64_t pid, bytes;
    } processes[MAX_HOLDINGS];
};

/* The numbers are CUDA's; the driver and the runtime agree on them. */
enum status {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEVICE_BUSY = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    ILLEGAL_ADDRESS = 700,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
};

struct account;

/* Both return NULL on failure. The default account is the one that SIMGPU_ACCOUNT names. */
struct account *account_open(const char *path, bool create);
struct account *account_default(void);
void account_close(struct account *);

/* Installs a machine, forgets every holding and starts a new generation. */
void account_reset(struct account *, const struct machine *);
const struct machine *account_machine(struct account *);
int64_t account_generation(struct account *);
void account_usage(struct account *, int gpu, struct usage *);

/* Keeps every other process out of the account for so long, as a driver's own lock can. */
void account_stall(struct account *, int64_t us);

/* While this is set, NVML's memory and process calls fail. */
void account_set_nvml_failing(struct account *, bool);
bool account_nvml_failing(struct account *);

/* Makes this process a holder on a GPU. The GPU's unowned bytes come on top of `bytes`. */
enum status account_join(struct account *, int gpu, int64_t bytes);
/* Adds to what this process holds on a GPU that it has joined; negative bytes give back. */
enum status account_charge(struct account *, int gpu, int64_t bytes);
/* Takes all that any process holds off its GPUs, or puts it back. */
enum status account_move(struct account *, int pid, bool to_host);

/* The monotonic clock, which all processes share. */
int64_t now_us(void);

/* The GPU that is slice number `index` of a card, or -1. */
int machine_slice(const struct machine *, int card, int index);
