/*
 * The account is a mapped file, guarded by POSIX record locks: byte 0 is the mutex, and a holder
 * keeps the byte at its pid locked. The kernel drops such locks when a process dies, before it is
 * reaped, and a forked child does not inherit them. No totals are stored and a holding becomes
 * valid by a single store, so a process killed at any point leaves the account consistent.
 *
 * A holder also locks a second byte through a descriptor of its own. That lock belongs to the open
 * file, so forked children share it until they exit or exec, as they share a GPU's device file.
 */
#include "account.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define FAMILY_BYTE(pid) ((off_t)1 << 32 | (pid))
#define WATCH_INTERVAL_US 10000

struct holding {
    _Atomic int32_t pid; /* 0 when the entry is unused. */
    int32_t gpu;
    int64_t bytes;
    bool on_host; /* Checkpointed, so it takes no room. */
    _Atomic int64_t ended_us; /* When nothing kept the memory any longer; 0 until then. */
};

struct shared {
    _Atomic int64_t generation;
    struct machine machine;
    struct {
        int64_t refusals;
        _Atomic bool nvml_failing;
        int64_t peak_bytes[MAX_GPUS];
        struct holding holdings[MAX_HOLDINGS];
    } state;
};

struct account {
    int fd;
    struct shared *shared;
    struct {
        int fd;
        pid_t pid;
        int64_t generation;
    } family;
    pid_t watching_pid; /* The process that runs `watcher`, or 0. */
    pthread_t watcher;
    _Atomic bool closing;
};

#define EACH_HOLDING(h, a)                                \
    for (struct holding *h = (a)->shared->state.holdings; \
         h < (a)->shared->state.holdings + MAX_HOLDINGS; h++)

/* Record locks do not exclude the threads of one process. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void lock_threads(void) { pthread_mutex_lock(&mutex); }
static void unlock_threads(void) { pthread_mutex_unlock(&mutex); }

/* Runs before device.c's constructor, so that a fork takes the two mutexes in their usual order. */
__attribute__((constructor(101))) static void guard_forks(void) {
    pthread_atfork(lock_threads, unlock_threads, unlock_threads);
}

static short lock_byte(int fd, int command, short type, off_t offset) {
    struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = 1};
    while (fcntl(fd, command, &range) != 0) {
        if (errno != EINTR) {
            perror("simgpu: cannot lock the account");
            abort();
        }
    }
    return range.l_type;
}

static void lock(struct account *a) {
    lock_threads();
    lock_byte(a->fd, F_SETLKW, F_WRLCK, 0);
}

static void unlock(struct account *a) {
    lock_byte(a->fd, F_SETLK, F_UNLCK, 0);
    unlock_threads();
}

/* F_OFD_GETLK, unlike F_GETLK, also sees the caller's own locks. */
static bool is_locked(struct account *a, off_t offset) {
    return lock_byte(a->fd, F_OFD_GETLK, F_WRLCK, offset) != F_UNLCK;
}

static const struct gpu *gpu_of(struct account *a, struct holding *h) {
    return &a->shared->machine.gpus[h->gpu];
}

int64_t now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* Says whether a holding's process, and every fork that keeps it, has ended, and notes when. */
static bool has_ended(struct account *a, struct holding *h) {
    pid_t pid = h->pid;
    if (!pid) return false;
    if (is_locked(a, pid) || (gpu_of(a, h)->forks_hold && is_locked(a, FAMILY_BYTE(pid)))) {
        h->ended_us = 0;
        return false;
    }
    if (!h->ended_us) h->ended_us = now_us();
    return true;
}

/* Runs in the process that made the host, so that a death is dated even if nobody is looking. */
static void *watch(void *account) {
    struct account *a = account;
    while (!a->closing) {
        EACH_HOLDING(h, a) has_ended(a, h);
        usleep(WATCH_INTERVAL_US);
    }
    return NULL;
}

static void forget_the_dead(struct account *a) {
    EACH_HOLDING(h, a) {
        if (!has_ended(a, h)) continue;
        int64_t ended_us = h->ended_us;
        if (ended_us && now_us() - ended_us >= gpu_of(a, h)->return_us) h->pid = 0;
    }
}

static bool is_on(struct account *a, struct holding *h, int gpu) {
    return h->pid && !h->on_host && (h->gpu == gpu || gpu_of(a, h)->parent == gpu);
}

static int64_t used_bytes(struct account *a, int gpu) {
    int64_t sum = 0;
    EACH_HOLDING(h, a) {
        if (is_on(a, h, gpu)) sum += h->bytes + gpu_of(a, h)->unowned_bytes;
    }
    return sum;
}

static int64_t usable_bytes(struct account *a, int gpu) {
    const struct gpu *g = &a->shared->machine.gpus[gpu];
    return g->total_bytes - g->reserved_bytes;
}

/* Says whether `bytes` more fit, and records the new peak or the refusal. */
static bool admit(struct account *a, int gpu, int64_t bytes) {
    int64_t *peaks = a->shared->state.peak_bytes;
    int card = a->shared->machine.gpus[gpu].parent;
    /* What stays within the peak fits and sets no record, so the dead need not be looked for. */
    if (card < 0 && bytes <= peaks[gpu] - used_bytes(a, gpu)) return true;
    forget_the_dead(a);
    if (bytes > usable_bytes(a, gpu) - used_bytes(a, gpu)) {
        a->shared->state.refusals++;
        return false;
    }
    for (int g = gpu; g >= 0; g = a->shared->machine.gpus[g].parent) {
        int64_t used = used_bytes(a, g) + bytes;
        if (used > peaks[g]) peaks[g] = used;
    }
    return true;
}

struct account *account_open(const char *path, bool create) {
    int fd = open(path, O_RDWR | O_CLOEXEC | (create ? O_CREAT : 0), 0666);
    if (fd < 0) return NULL;
    void *shared = MAP_FAILED;
    if (create ? ftruncate(fd, sizeof(struct shared)) == 0
               : lseek(fd, 0, SEEK_END) == sizeof(struct shared))
        shared = mmap(NULL, sizeof(struct shared), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED) {
        close(fd);
        return NULL;
    }
    struct account *a = malloc(sizeof *a);
    *a = (struct account){.fd = fd, .shared = shared};
    if (create && pthread_create(&a->watcher, NULL, watch, a) == 0) a->watching_pid = getpid();
    return a;
}

struct account *account_default(void) {
    static struct account *_Atomic account;
    if (!account) {
        lock_threads();
        const char *path = getenv("SIMGPU_ACCOUNT");
        if (!account && path) account = account_open(path, false);
        unlock_threads();
    }
    return account;
}

/* Closing any descriptor of the file drops all of this process's locks on it. */
void account_close(struct account *a) {
    a->closing = true;
    if (a->watching_pid == getpid()) pthread_join(a->watcher, NULL);
    lock_threads();
    munmap(a->shared, sizeof(struct shared));
    close(a->fd);
    unlock_threads();
    free(a);
}

void account_reset(struct account *a, const struct machine *machine) {
    lock(a);
    memset(&a->shared->state, 0, sizeof a->shared->state);
    a->shared->machine = *machine;
    a->shared->generation++;
    unlock(a);
}

const struct machine *account_machine(struct account *a) { return &a->shared->machine; }

int64_t account_generation(struct account *a) { return a->shared->generation; }

void account_usage(struct account *a, int gpu, struct usage *usage) {
    lock(a);
    forget_the_dead(a);
    usage->used_bytes = used_bytes(a, gpu);
    usage->free_bytes = usable_bytes(a, gpu) - usage->used_bytes;
    usage->peak_bytes = a->shared->state.peak_bytes[gpu];
    usage->refusals = a->shared->state.refusals;
    usage->process_count = 0;
    EACH_HOLDING(h, a) {
        if (!is_on(a, h, gpu) || !is_locked(a, h->pid)) continue;
        usage->processes[usage->process_count].pid = h->pid;
        usage->processes[usage->process_count++].bytes = h->bytes;
    }
    unlock(a);
}

void account_stall(struct account *a, int64_t us) {
    if (us <= 0) return;
    lock(a);
    usleep(us);
    unlock(a);
}

void account_set_nvml_failing(struct account *a, bool failing) {
    a->shared->state.nvml_failing = failing;
}

bool account_nvml_failing(struct account *a) { return a->shared->state.nvml_failing; }

/* A new descriptor for each process and generation, so that earlier forks do not share it. */
static void open_family(struct account *a) {
    if (a->family.pid == getpid() && a->family.generation == a->shared->generation) return;
    if (a->family.pid) close(a->family.fd);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", a->fd);
    a->family.fd = open(path, O_RDWR | O_CLOEXEC);
    a->family.pid = getpid();
    a->family.generation = a->shared->generation;
    lock_byte(a->family.fd, F_OFD_SETLK, F_RDLCK, FAMILY_BYTE(getpid()));
}

static enum status join(struct account *a, int gpu, int64_t bytes) {
    forget_the_dead(a);
    struct holding *unused = NULL;
    EACH_HOLDING(h, a) {
        if (is_on(a, h, gpu) && a->shared->machine.gpus[gpu].exclusive) return DEVICE_BUSY;
        if (!h->pid && !unused) unused = h;
    }
    if (!unused) return DEVICE_BUSY;
    if (!admit(a, gpu, bytes + a->shared->machine.gpus[gpu].unowned_bytes)) return OUT_OF_MEMORY;
    lock_byte(a->fd, F_SETLK, F_WRLCK, getpid());
    unused->gpu = gpu;
    unused->bytes = bytes;
    unused->on_host = false;
    unused->ended_us = 0;
    unused->pid = getpid();
    return OK;
}

enum status account_join(struct account *a, int gpu, int64_t bytes) {
    /* Before the account is locked, since closing a descriptor would drop that lock. */
    lock_threads();
    open_family(a);
    unlock_threads();
    lock(a);
    enum status status = join(a, gpu, bytes);
    unlock(a);
    return status;
}

static enum status charge(struct account *a, int gpu, int64_t bytes) {
    pid_t pid = getpid();
    EACH_HOLDING(h, a) {
        if (h->pid != pid || h->gpu != gpu) continue;
        if (bytes > 0 && !admit(a, gpu, bytes)) return OUT_OF_MEMORY;
        h->bytes += bytes;
        return OK;
    }
    return NOT_INITIALIZED;
}

enum status account_charge(struct account *a, int gpu, int64_t bytes) {
    lock(a);
    enum status status = charge(a, gpu, bytes);
    unlock(a);
    return status;
}

static enum status move(struct account *a, int pid, bool to_host) {
    EACH_HOLDING(h, a) {
        if (h->pid != pid) continue;
        const struct gpu *g = gpu_of(a, h);
        if (g->checkpoints == CHECKPOINTS_UNSUPPORTED) return NOT_SUPPORTED;
        if (h->on_host && !admit(a, h->gpu, h->bytes + g->unowned_bytes)) return OUT_OF_MEMORY;
        h->on_host = to_host && g->checkpoints == CHECKPOINTS_FREE;
    }
    return OK;
}

enum status account_move(struct account *a, int pid, bool to_host) {
    lock(a);
    enum status status = move(a, pid, to_host);
    unlock(a);
    return status;
}

int machine_slice(const struct machine *m, int card, int index) {
    for (int gpu = m->card_count; gpu < m->gpu_count; gpu++) {
        if (m->gpus[gpu].parent == card && index-- == 0) return gpu;
    }
    return -1;
}
