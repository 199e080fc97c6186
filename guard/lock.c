/* Not a pthread mutex, which before glibc 2.34 needs libpthread, and costs twice as much. */
#include "base.h"

enum { SPINS = 200, NAP_NANOSECONDS = 20000 };

static _Atomic bool locked;

/* Here and in the ledger, syscall keeps a thread from being cancelled halfway. */
COLD void nap(long moments)
{
	syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = moments * NAP_NANOSECONDS}, NULL);
}

bool try_lock(void)
{
	return !atomic_exchange(&locked, true);
}

void lock(void)
{
	while (!LIKELY(try_lock()))
		for (unsigned spins = 0; atomic_load_explicit(&locked, memory_order_relaxed); spins++)
			if (spins >= SPINS)
				nap(1);
}

void unlock(void)
{
	atomic_store_explicit(&locked, false, memory_order_release);
}
