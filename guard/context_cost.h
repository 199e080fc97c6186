/* What a context is charged. Its size is known only once it exists, so there are two steps around the driver:
 *
 *     if (!context_reserve(&cost, gpu))
 *             return CUDA_ERROR_OUT_OF_MEMORY;
 *     if (real(...))
 *             context_cancel(&cost);
 *     else if (!context_settle(&cost))
 *             destroy the context, then return context_refuse(&cost);
 */
#ifndef GUARD_CONTEXT_COST_H
#define GUARD_CONTEXT_COST_H

#include "gpu.h"

struct context_cost {
	struct gpu *gpu;
	uint64_t bytes; /* charged */
	uint64_t needed; /* once it is settled */
	bool guessed, finished;
};

/* Without the lock. */
bool context_reserve(struct context_cost *cost, struct gpu *gpu);
void context_cancel(struct context_cost *cost);
bool context_settle(struct context_cost *cost);
CUresult context_refuse(struct context_cost *cost);

/* With it. The first is for a context that the driver has made by itself, and gives the charge. The second is
 * for one that has ended, with the code that was loaded into it. */
uint64_t context_charge_flat(struct gpu *gpu);
void context_credit(struct gpu *gpu, uint64_t bytes);

#endif
