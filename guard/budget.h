/* This process's account with each GPU's budget. Memory is charged before the driver is asked for it, and
 * credited after the driver has taken it back. */
#ifndef GUARD_BUDGET_H
#define GUARD_BUDGET_H

#include <stdbool.h>

#include "cuda_api.h"
#include "ledger.h"
#include "plan.h"

struct gpu {
	_Atomic bool known;
	CUdevice device;
	struct limits limits;
	struct ledger_entry entry;
};

/* With the lock held. */
bool budget_start(void); /* false: there is no plan to enforce */
void budget_forget(void);
void budget_exchange(struct gpu *gpu, uint64_t credit, uint64_t charge); /* past the budget, if need be */

/* Without it. */
struct gpu *budget_gpu(CUdevice device); /* NULL: the driver knows no such device */
struct gpu *budget_gpu_at(const CUmemLocation *location); /* also NULL for host memory */
bool budget_charge(struct gpu *gpu, uint64_t bytes);
void budget_credit(struct gpu *gpu, uint64_t bytes);
uint64_t budget_left(struct gpu *gpu);
bool budget_exceeded(struct gpu *gpu, uint64_t tolerance);
/* Tells the user, the first time, and gives the error to return. */
CUresult budget_refuse(struct gpu *gpu, uint64_t bytes, const char *what);

#endif
