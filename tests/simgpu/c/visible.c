#include "visible.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static int card_at(const struct machine *m, long index) {
    if (index >= m->card_count) return -1;
    const char *order = getenv("CUDA_DEVICE_ORDER");
    return order && strcmp(order, "PCI_BUS_ID") == 0 ? index : m->cuda_order[index];
}

/* The GPU that an index, a UUID or an unambiguous UUID prefix names, or -1. */
static int resolve(const struct machine *m, const char *entry, size_t length) {
    if (isdigit((unsigned char)*entry)) {
        char *end;
        long index = strtol(entry, &end, 10);
        return end == entry + length ? card_at(m, index) : -1;
    }
    if (length <= strlen("GPU-")) return -1;
    int found = -1;
    for (int gpu = 0; gpu < m->gpu_count; gpu++) {
        if (strncmp(m->gpus[gpu].uuid, entry, length) != 0) continue;
        if (found >= 0) return -1;
        found = gpu;
    }
    return found;
}

/* The list ends at its first bad entry; a repeated entry empties it. */
static int parse(const struct machine *m, const char *list, int gpus[MAX_GPUS]) {
    int count = 0;
    while (*list) {
        list += strspn(list, " ");
        size_t length = strcspn(list, ",");
        int gpu = resolve(m, list, length);
        if (gpu < 0) break;
        for (int i = 0; i < count; i++) {
            if (gpus[i] == gpu) return 0;
        }
        gpus[count++] = gpu;
        list += length + (list[length] == ',');
    }
    return count;
}

int visible_gpus(const struct machine *m, int gpus[MAX_GPUS]) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    int count = list ? parse(m, list, gpus) : m->card_count;
    for (int i = 0; !list && i < count; i++) gpus[i] = card_at(m, i);

    /* A process that can see any MIG slice sees the first one and nothing else. */
    for (int i = 0; i < count; i++) {
        int slice = m->gpus[gpus[i]].parent >= 0 ? gpus[i] : machine_slice(m, gpus[i], 0);
        if (slice >= 0) {
            gpus[0] = slice;
            return 1;
        }
    }
    return count;
}
