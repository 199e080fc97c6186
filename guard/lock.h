/* The one lock over this process's books. It is never held across a call to the driver, and no other
 * process ever waits for it. */
#ifndef GUARD_LOCK_H
#define GUARD_LOCK_H

#include <stdatomic.h>
#include <stdbool.h>

extern _Atomic bool locked;

void wait_for_lock(void);
void nap(long nanoseconds);

static inline void lock(void)
{
	if (atomic_exchange_explicit(&locked, true, memory_order_acquire))
		wait_for_lock();
}

static inline void unlock(void)
{
	atomic_store_explicit(&locked, false, memory_order_release);
}

#endif
