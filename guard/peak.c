/* Keeps the ledger's summary of the job: its peaks, in whole GPU pages, and what makes them a poor guide. */
#include "accounts.h"

static struct ledger_summary *open_summary(struct gpu *gpu)
{
	struct ledger_summary *summary = ledger_summary(&gpu->entry);
	const struct share *share = gpu->limits.share;
	raise_to(&summary->memory, share->memory ?: gpu->device.memory);
	raise_to(&summary->total, share->total);
	raise_to(&summary->shards, share->job);
	raise_to(&summary->procs, share->procs);
	if (share->step < share->job)
		summary->flags |= PARTIAL_STEP;
	return summary;
}

static bool is_shared(const struct gpu *gpu)
{
	return gpu->others.job || gpu->limits.share->procs > 1;
}

/* Counts no process that has ended. */
COLD static void raise_peaks(struct gpu *gpu)
{
	struct ledger_entry *entry = &gpu->entry;
	ledger_reap(entry);
	if (!entry->own_peak)
		ledger_tally(entry)->unfinished++;
	struct ledger_summary *summary = open_summary(gpu);
	struct holders holders = ledger_holders(entry, false);
	gpu->others = ledger_others(entry);
	raise_to(&summary->procs, holders.count);
	entry->job_peak = raise_to(&summary->peak, round_up(plus(entry->held, gpu->others.job), GPU_PAGE));
	entry->own_peak = raise_to(&summary->process_peak, round_up(entry->held, GPU_PAGE));
	if (is_shared(gpu)) /* the largest may have taken its memory before this process came */
		entry->shared_peak = raise_to(&ledger_tally(entry)->shared_peak, round_up(holders.most, GPU_PAGE));
}

void peak_check(struct gpu *gpu)
{
	const struct ledger_entry *entry = &gpu->entry;
	uint64_t own_peak = is_shared(gpu) ? least(entry->shared_peak, entry->own_peak) : entry->own_peak;
	if (!LIKELY(entry->held <= own_peak && entry->held + gpu->others.job <= entry->job_peak))
		raise_peaks(gpu);
}

COLD void peak_flag(struct gpu *gpu, unsigned flags)
{
	LOCK_FOR_SCOPE();
	ledger_verify(&gpu->entry);
	open_summary(gpu)->flags |= flags;
}
