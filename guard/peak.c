#include "peak.h"

#include <stdatomic.h>

#include "hooks.h"
#include "lock.h"
#include "sizes.h"
#include "speed.h"
#include "survey.h"
#include "symbols.h"

static uint64_t raise_to(_Atomic uint64_t *figure, uint64_t value)
{
	uint64_t seen = *figure;
	while (seen < value && !atomic_compare_exchange_weak(figure, &seen, value))
		;
	return most(seen, value);
}

static struct ledger_summary *open_summary(struct gpu *gpu)
{
	struct ledger_summary *summary = ledger_summary(&gpu->entry);
	const struct share *share = gpu->limits.share;
	if (!summary)
		return NULL;
	raise_to(&summary->memory, share->memory ?: gpu->device.memory);
	raise_to(&summary->total, share->total);
	raise_to(&summary->shards, share->job);
	raise_to(&summary->procs, share->procs);
	if (share->step < share->job)
		summary->flags |= PARTIAL_STEP;
	return summary;
}

/* Counts neither a process that has ended nor the guess for a context, whose process comes here once that is
 * measured. */
COLD static void record_peak(struct gpu *gpu)
{
	struct ledger_entry *entry = &gpu->entry;
	if (gpu->guessing)
		return;
	ledger_verify(entry);
	ledger_reap(entry);
	struct ledger_summary *summary = open_summary(gpu);
	if (!summary) {
		entry->job_peak = entry->own_peak = UINT64_MAX;
		return;
	}
	uint64_t together = entry->held, processes = 1;
	for (struct ledger_peer peer = {0}; ledger_next_peer(entry, &peer);) {
		together = plus(together, peer.note.guess_until ? 0 : peer.held);
		processes += peer.held > 0;
	}
	raise_to(&summary->procs, processes);
	entry->job_peak = raise_to(&summary->peak, round_up(together, GPU_PAGE));
	entry->own_peak = raise_to(&summary->process_peak, round_up(entry->held, GPU_PAGE));
}

void peak_check(struct gpu *gpu)
{
	const struct ledger_entry *entry = &gpu->entry;
	if (!LIKELY(entry->held <= entry->own_peak && entry->held + gpu->others <= entry->job_peak))
		record_peak(gpu);
}

COLD void peak_review(struct gpu *gpu)
{
	gpu->others = ledger_others(&gpu->entry).job;
	peak_check(gpu);
}

COLD void peak_flag(struct gpu *gpu, unsigned flags)
{
	lock();
	ledger_verify(&gpu->entry);
	struct ledger_summary *summary = open_summary(gpu);
	if (summary)
		summary->flags |= flags;
	unlock();
}

/* For the Python hook. A framework's own cap refuses a request before the driver sees it. */
EXPORT void shardguard_flag(int ordinal, unsigned flags)
{
	struct gpu *gpu = has_plan() ? gpu_of(ordinal) : NULL;
	if (gpu)
		peak_flag(gpu, flags);
}

/* For the Python hook, as its process exits: counts the code that it has loaded since the last survey. */
EXPORT void shardguard_survey(void)
{
	for (int ordinal = 0; ordinal < MAX_GPUS; ordinal++) {
		struct gpu *gpu = gpu_if_known(ordinal);
		if (gpu)
			survey(gpu, NULL);
	}
}
