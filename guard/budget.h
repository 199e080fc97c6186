/* This process's account with each GPU's budget. Memory is charged before the driver is asked for it, and
 * credited after the driver has taken it back. */
#ifndef GUARD_BUDGET_H
#define GUARD_BUDGET_H

#include <stdbool.h>

#include "gpu.h"

/* With the lock held. */
void budget_exchange(struct gpu *gpu, uint64_t credit, uint64_t charge); /* past the budget, if need be */

/* Without it. Call budget_confirm after each charge that succeeds, once the driver has answered. */
bool budget_charge(struct gpu *gpu, uint64_t bytes);
bool budget_charge_now(struct gpu *gpu, uint64_t bytes); /* asks no NVML, and waits for no context */
void budget_confirm(struct gpu *gpu);
void budget_credit(struct gpu *gpu, uint64_t bytes);

/* What the job's living processes hold, and what that leaves, by the ledger and the last survey. */
struct use budget_use(struct gpu *gpu);
uint64_t budget_left(struct gpu *gpu);
bool budget_exceeded(struct gpu *gpu, uint64_t tolerance);
/* Waits while a context of unknown size is being made, since it may need less than is reserved for it.
 * Says whether there was one. */
bool budget_await_guesses(struct gpu *gpu);
/* Before a refusal: waits for those, and surveys. */
void budget_review(struct gpu *gpu);

#endif
