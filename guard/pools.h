/* Stream-ordered pools. A pool is charged for what it has reserved, in use or not, as the driver reports it.
 * The memory of a GPU's graphs is kept as one more pool, which has no handle. */
#ifndef GUARD_POOLS_H
#define GUARD_POOLS_H

#include "budget.h"

/* The driver grows a pool by multiples of this. */
enum { POOL_CHUNK = 32 << 20 };

struct pool {
	enum { VACANT, OPEN, CLOSING, DESTROYED } state;
	CUmemoryPool handle;
	struct gpu *gpu; /* NULL: in host memory */
	uint64_t reserved; /* as last measured */
	uint64_t expected; /* growth that is charged for allocations under way */
	uint64_t used; /* by allocations on record and under way */
	uint64_t measurement; /* the number of the last one */
	unsigned visitors; /* threads that are asking the driver about it */
	unsigned undoing; /* threads that are giving back growth past the budget */
};

/* NULL where the pool is not yet known. */
struct pool *pool_find(CUmemoryPool handle);
/* Finds or enters it. NULL where there are too many. */
struct pool *pool_enter(CUmemoryPool handle, struct gpu *gpu);
/* Brings its charge up to date, and takes `expected` of the growth that was charged ahead as settled. */
void pool_measure(struct pool *pool, uint64_t expected);
void pool_shrink(struct pool *pool);

/* Measures the pools that may have changed by themselves. */
void pools_review(void);
/* Has the GPU's pools give back what they do not use. False if it has none. */
bool pools_trim(struct gpu *gpu);

/* With the lock held. */
void pool_take_back(struct pool *pool, uint64_t bytes);
void pools_forget(void);

#endif
