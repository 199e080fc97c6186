/* The one lock over this process's books. It is never held across a call to the driver, and no other
 * process ever waits for it. */
#ifndef GUARD_LOCK_H
#define GUARD_LOCK_H

#include <stdatomic.h>
#include <stdbool.h>

extern _Atomic bool locked;

void wait_for_lock(void);
/* Sleeps for so many short moments. */
enum { NAPS_PER_MILLISECOND = 50 };
void nap(long count);

static inline bool try_lock(void)
{
	return atomic_compare_exchange_strong(&locked, &(bool){false}, true);
}

static inline void lock(void)
{
	if (!try_lock())
		wait_for_lock();
}

static inline void unlock(void)
{
	atomic_store_explicit(&locked, false, memory_order_release);
}

#endif
