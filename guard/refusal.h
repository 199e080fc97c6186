/* What the user is told of a request that the budget refuses. */
#ifndef GUARD_REFUSAL_H
#define GUARD_REFUSAL_H

#include "gpu.h"

/* With the lock held. */
void refusals_forget(void);
/* Without it. Tells the user, the first time, and gives the error to return. */
CUresult budget_refuse(struct gpu *gpu, uint64_t bytes, const char *what);

#endif
