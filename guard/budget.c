/* Decides whether memory fits the budget, among processes that never wait for each other. */
#include "accounts.h"

enum { COLLISIONS = 32 };

COLD_DATA struct plan plan;

/* Whether this process may hold so many more bytes, beside what the others held at the last look. */
static bool seems_to_fit(const struct gpu *gpu, uint64_t bytes)
{
	uint64_t wanted = plus(gpu->entry.held, bytes);
	return plus(wanted, gpu->others.job) <= gpu->limits.job && plus(wanted, gpu->others.step) <= gpu->limits.step;
}

static bool fits(struct gpu *gpu, uint64_t bytes)
{
	gpu->others = ledger_others(&gpu->entry);
	return seems_to_fit(gpu, bytes);
}

/* Publishes the request before it reads the others' slots, so that of two that collide, one sees the other. */
bool budget_charge_quickly(struct gpu *gpu, uint64_t bytes)
{
	struct ledger_entry *entry = &gpu->entry;
	ledger_check(entry);
	if (!bytes || !seems_to_fit(gpu, bytes))
		return !bytes;
	ledger_publish(entry, entry->held + bytes);
	bool taken = fits(gpu, 0);
	if (!taken)
		ledger_publish(entry, entry->held - bytes);
	return taken;
}

/* A request is published only if it seems to fit, so that a hopeless one never crowds out another. If it no
 * longer fits then, it has collided with another process's; both step back, for different times. */
COLD bool budget_charge(struct gpu *gpu, uint64_t bytes)
{
	for (int attempt = 1; attempt <= COLLISIONS; attempt++) {
		lock();
		ledger_check(&gpu->entry);
		if (!fits(gpu, bytes))
			ledger_reap(&gpu->entry);
		bool hopeful = fits(gpu, bytes), granted = budget_charge_quickly(gpu, bytes);
		long place = gpu->entry.index % 16;
		unlock();
		if (granted || !hopeful)
			return granted;
		nap(place * attempt);
	}
	return false;
}

void budget_exchange(struct gpu *gpu, uint64_t credit, uint64_t charge)
{
	ledger_check(&gpu->entry);
	ledger_publish(&gpu->entry, plus(minus(gpu->entry.held, credit), charge));
}

COLD void budget_credit(struct gpu *gpu, uint64_t bytes)
{
	LOCK_FOR_SCOPE();
	budget_exchange(gpu, bytes, 0);
}

/* Reaping takes a system call for each slot. A process's end shows as memory that has come free on the card and not
 * in the ledger. A neighbour may take that memory before it is seen, so this also reaps once a second. */
uint64_t budget_left(struct gpu *gpu, uint64_t free_on_card)
{
	struct ledger_entry *entry = &gpu->entry;
	LOCK_FOR_SCOPE();
	ledger_check(entry);
	gpu->others = ledger_others(entry);
	if (free_on_card + gpu->others.job + entry->held > gpu->explained || gpu->reaped != entry->second) {
		ledger_reap(entry);
		gpu->others = ledger_others(entry);
		gpu->reaped = entry->second;
	}
	gpu->explained = free_on_card + gpu->others.job + entry->held;
	uint64_t most = least(minus(gpu->limits.job, gpu->others.job), minus(gpu->limits.step, gpu->others.step));
	/* The process's own context comes out of the reserve, and the rest of that is not shown as free. */
	return minus(most, entry->held + minus(gpu->limits.reserve, least(gpu->context, entry->held)));
}
