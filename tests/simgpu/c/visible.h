/* Which GPUs CUDA shows to this process. */
#pragma once
#include "account.h"

/* Fills `gpus` by ordinal, from CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER; returns the count. */
int visible_gpus(const struct machine *, int gpus[MAX_GPUS]);
