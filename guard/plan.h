/* SHARDGUARD_PLAN, as shardguard/plan.py writes it, and the budgets that follow. Pure: no effects, no state.
 *
 *     step=0 headroom=536870912 procs=auto view=1 gres=shard:a100 gpu=ID,UUID,MEMORY,TOTAL,JOB,STEP,PROCS gpu=...
 */
#ifndef GUARD_PLAN_H
#define GUARD_PLAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_GPUS = 64, NAME_SIZE = 80, UUID_SIZE = 16 };

struct share {
	char id[NAME_SIZE], uuid[NAME_SIZE];
	uint64_t memory; /* 0: unknown */
	uint64_t total, job, step; /* shards */
	uint64_t procs;
};

struct plan {
	uint64_t step; /* a digest of its name */
	uint64_t headroom;
	bool view;
	char gres[NAME_SIZE]; /* "shard" or "shard:TYPE", or "" where no --gres can be advised */
	int count;
	struct share shares[MAX_GPUS];
};

/* A device as CUDA shows it to this process, or a card as NVML does. */
struct device {
	int ordinal;
	unsigned char uuid[UUID_SIZE];
	uint64_t memory;
};

struct limits {
	const struct share *share;
	uint64_t job, step; /* budgets */
	uint64_t context; /* the flat charge for one */
};

/* NULL, or what is wrong with the text. */
const char *plan_parse(const char *text, struct plan *plan);
/* `visible` is CUDA_VISIBLE_DEVICES as the driver read it, or NULL where it was unset. */
struct limits plan_limits(const struct plan *plan, const struct device *device, const char *visible);
/* `memory` serves where the share does not know its GPU's. */
struct limits share_limits(const struct plan *plan, const struct share *share, uint64_t memory);
/* The share of one of the `count` cards that NVML shows, or NULL. The ordinal is NVML's index, or -1. */
const struct share *plan_share_of_card(const struct plan *plan, const struct device *card, int count);
/* From "GPU-8f6e…" or "MIG-8f6e…", whole. */
bool uuid_parse(const char *name, unsigned char uuid[UUID_SIZE]);

/* A step's number from its name, or from a plan's text. -1 for `batch` and the like. */
int64_t step_number(const char *name, size_t length);
int64_t plan_step_number(const char *text);

uint64_t digest(const void *bytes, size_t length);

#endif
