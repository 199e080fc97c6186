/* This process's plan, and what it knows of each GPU. */
#ifndef GUARD_GPU_H
#define GUARD_GPU_H

#include <stdbool.h>

#include "cuda_api.h"
#include "ledger.h"
#include "nvml_api.h"
#include "plan.h"

/* The fields after `limits` are under the lock. */
struct gpu {
	_Atomic bool known;
	struct device device;
	struct limits limits;
	struct ledger_entry entry;

	/* budget.c */
	uint64_t ceiling; /* what this process may hold, beside what the others held at the last look */
	uint64_t others; /* the sum of their slots at that look */
	uint64_t most_room; /* the most that was left of the budget since the last survey */
	unsigned unconfirmed; /* charges for which the driver has not yet answered */

	/* survey.c */
	nvmlDevice_t card; /* NULL: NVML is not asked */
	bool distrusted; /* NVML's figures mean nothing for this process */
	uint64_t excess; /* the part of entry.held that only NVML has shown: loaded code, stacks, gaps */
	struct use unpublished; /* what NVML showed the other processes to hold beyond their slots */

	/* context_cost.c */
	unsigned starting, guessing; /* contexts that are being made, and those among them of unknown size */
	uint64_t context_events; /* rises whenever a context starts, is made or ends */
};

extern struct plan plan;

/* With the lock held. */
bool gpus_start(void); /* false: there is no plan to enforce */
void gpus_forget(void);

/* Without it. */
struct gpu *gpu_of(CUdevice ordinal); /* NULL: the driver knows no such device */
struct gpu *gpu_if_known(CUdevice ordinal); /* never asks the driver */
struct gpu *gpu_at(const CUmemLocation *location); /* also NULL for host memory */
/* For NVML's card of this share. It is the CUDA device's own, if the process has used that. */
struct gpu *gpu_of_card(const struct device *card, const struct share *share);

#endif
