/* Not a pthread mutex, which before glibc 2.34 needs libpthread, and costs twice as much. */
#include "lock.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SPINS = 200, NAP_NANOSECONDS = 20000 };

_Atomic bool locked;

/* Here and in the ledger, syscall keeps a thread from being cancelled halfway. */
void nap(long nanoseconds)
{
	syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = nanoseconds}, NULL);
}

void wait_for_lock(void)
{
	do {
		for (unsigned spins = 0; atomic_load_explicit(&locked, memory_order_relaxed); spins++)
			if (spins >= SPINS)
				nap(NAP_NANOSECONDS);
	} while (atomic_exchange_explicit(&locked, true, memory_order_acquire));
}
