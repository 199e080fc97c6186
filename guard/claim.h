/* The two steps around a driver call that takes memory:
 *
 *     struct claim claim;
 *     if (!claim_in_context(&claim, bytes))
 *             return CUDA_ERROR_OUT_OF_MEMORY;
 *     CUresult result = real(address, bytes);
 *     return claim_close(&claim, result, ADDRESSES, result ? 0 : *address);
 */
#ifndef GUARD_CLAIM_H
#define GUARD_CLAIM_H

#include "budget.h"
#include "records.h"
#include "refusal.h"

struct claim {
	struct gpu *gpu; /* NULL: nothing is counted, and the driver gives its own answer */
	CUcontext context;
	uint64_t bytes;
};

/* Charges the bytes, if need be after the process's pools have given back what they keep in reserve. */
bool charge_or_make_room(struct gpu *gpu, uint64_t bytes);

/* False where the budget refuses. */
bool claim_on(struct claim *claim, struct gpu *gpu, uint64_t bytes);
bool claim_in_context(struct claim *claim, uint64_t bytes);
CUresult claim_close(const struct claim *claim, CUresult result, enum kind kind, uint64_t key);

/* contexts.c: the GPU of this thread's context, or NULL. */
struct gpu *current_gpu(CUcontext *context);
void contexts_forget(void);

#endif
