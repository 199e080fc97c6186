#include "claim.h"

#include "lock.h"
#include "peak.h"
#include "pools.h"

bool charge_or_make_room(struct gpu *gpu, uint64_t bytes)
{
	return budget_charge(gpu, bytes) || (pools_trim(gpu) && budget_charge(gpu, bytes));
}

bool claim_on(struct claim *claim, struct gpu *gpu, uint64_t bytes)
{
	*claim = (struct claim){.gpu = gpu, .bytes = bytes};
	if (!gpu || charge_or_make_room(gpu, bytes))
		return true;
	budget_refuse(gpu, bytes, "");
	return false;
}

bool claim_in_context(struct claim *claim, uint64_t bytes)
{
	CUcontext context = NULL;
	bool granted = claim_on(claim, bytes ? current_gpu(&context) : NULL, bytes);
	claim->context = context;
	return granted;
}

CUresult claim_close(const struct claim *claim, CUresult result, enum kind kind, uint64_t key)
{
	if (!claim->gpu)
		return result;
	lock();
	claim->gpu->unconfirmed--; /* budget_confirm, within the same lock */
	if (result == CUDA_SUCCESS) {
		records_add_locked(kind, key, claim->gpu, claim->bytes, (uintptr_t)claim->context, NULL);
		peak_check(claim->gpu);
	} else {
		budget_exchange(claim->gpu, claim->bytes, 0);
	}
	unlock();
	return result;
}
