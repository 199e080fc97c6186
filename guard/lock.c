/* Not a pthread mutex, which before glibc 2.34 needs libpthread, and costs twice as much. */
#include "lock.h"

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "speed.h"

enum { SPINS = 200, NAP_NANOSECONDS = 1000000 / NAPS_PER_MILLISECOND };

_Atomic bool locked;

/* Here and in the ledger, syscall keeps a thread from being cancelled halfway. */
COLD void nap(long count)
{
	syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = count * NAP_NANOSECONDS}, NULL);
}

COLD void wait_for_lock(void)
{
	do {
		for (unsigned spins = 0; atomic_load_explicit(&locked, memory_order_relaxed); spins++)
			if (spins >= SPINS)
				nap(1);
	} while (!try_lock());
}
