/* NVML is read without the lock, while other threads and processes allocate and free. So a figure is compared
 * with the most that the process can have been charged meanwhile, and a charge falls only on a reading that
 * nothing overlapped. */
#include "survey.h"

#include <unistd.h>

#include "budget.h"
#include "lock.h"
#include "message.h"
#include "nvml.h"
#include "pools.h"
#include "processes.h"
#include "sizes.h"
#include "speed.h"

/* The books just before NVML was asked, and its answer. */
struct reading {
	uint64_t held, excess, risen, context_events;
	unsigned unconfirmed;
	struct process_list list;
};

static bool read_card(struct gpu *gpu, nvmlDevice_t card, struct reading *reading)
{
	lock();
	card = gpu->distrusted ? NULL : card ?: gpu->card;
	unlock();
	if (!card)
		return false;
	pools_review(); /* or a graph's memory would be counted twice, as the pool's and as excess */
	lock();
	*reading = (struct reading){gpu->entry.held, gpu->excess, gpu->entry.risen, gpu->context_events,
				    gpu->unconfirmed, {0}};
	unlock();
	return process_list_open(&reading->list, card);
}

static bool undisturbed(const struct gpu *gpu, const struct reading *reading, unsigned own_charges)
{
	return reading->unconfirmed == own_charges && reading->risen == gpu->entry.risen;
}

static bool own_figure(const struct reading *reading, uint64_t *bytes)
{
	return process_list_find(&reading->list, (uint32_t)getpid(), bytes);
}

static void distrust(struct gpu *gpu)
{
	gpu->distrusted = true;
	gpu->card = NULL;
	gpu->unpublished = (struct use){0};
}

/* Once NVML has named the process, the others may look it up too. */
static void publish_pid(struct gpu *gpu, uint32_t pid_namespace)
{
	gpu->entry.note.pid = (uint32_t)getpid();
	gpu->entry.note.pid_namespace = pid_namespace;
	ledger_publish_note(&gpu->entry);
}

/* NVML misses managed memory, so a figure below the charges lowers none of them but the excess. */
static void correct_own_excess(struct gpu *gpu, const struct reading *reading, uint32_t pid_namespace)
{
	uint64_t figure;
	if (!gpu->context_events || gpu->starting || gpu->context_events != reading->context_events ||
	    !own_figure(reading, &figure))
		return;
	publish_pid(gpu, pid_namespace);
	uint64_t explained = plus(minus(reading->held, reading->excess), gpu->entry.risen - reading->risen);
	uint64_t excess = minus(figure, explained);
	if (excess > gpu->excess || undisturbed(gpu, reading, 0)) {
		budget_exchange(gpu, gpu->excess, excess);
		gpu->excess = excess;
	}
}

/* An idle process never surveys, so the code that it loaded last is in no slot. */
static void count_unpublished(struct gpu *gpu, const struct reading *reading, uint32_t pid_namespace)
{
	struct use sum = {0};
	for (struct ledger_peer peer = {0}; pid_namespace && ledger_next_peer(&gpu->entry, &peer);) {
		uint64_t figure;
		if (peer.note.pid_namespace != pid_namespace || peer.note.guess_until ||
		    !process_list_find(&reading->list, peer.note.pid, &figure))
			continue;
		sum.job = plus(sum.job, minus(figure, peer.held));
		sum.step = plus(sum.step, peer.in_step ? minus(figure, peer.held) : 0);
	}
	gpu->unpublished = sum;
}

static void apply_reading(struct gpu *gpu, struct reading *reading)
{
	uint32_t pid_namespace = own_pid_namespace();
	lock();
	ledger_verify(&gpu->entry);
	if (!gpu->distrusted) {
		correct_own_excess(gpu, reading, pid_namespace);
		count_unpublished(gpu, reading, pid_namespace);
	}
	unlock();
	process_list_close(&reading->list);
}

/* The others may have ended, or published it themselves. */
static void drop_unpublished(struct gpu *gpu)
{
	lock();
	gpu->unpublished = (struct use){0};
	unlock();
}

COLD void survey(struct gpu *gpu, nvmlDevice_t card)
{
	struct reading reading;
	if (read_card(gpu, card, &reading))
		apply_reading(gpu, &reading);
	else
		drop_unpublished(gpu);
}

static void warn_of_earlier_ledger(const struct gpu *gpu, const struct process_list *list)
{
	for (const nvmlProcessInfo_t *process = list->processes; process < list->processes + list->count; process++)
		if (maps_removed_file(process->pid, ledger_path_end()))
			SAY_ONCE("the job's ledger was removed and made anew; what process %u holds on GPU %d "
				 "is not counted until it next allocates or frees",
				 process->pid, gpu->device.ordinal);
}

COLD bool survey_before_context(struct gpu *gpu)
{
	lock();
	bool has_card = gpu->card || gpu->distrusted;
	unlock();
	nvmlDevice_t card = has_card ? NULL : nvml_card(gpu->device.uuid);
	lock();
	if (card && !gpu->distrusted)
		gpu->card = card;
	unlock();
	struct reading reading;
	if (!read_card(gpu, NULL, &reading))
		return false;
	uint64_t figure;
	lock();
	/* Before its first context a process is not listed. In a PID namespace, an older driver lists the host's
	 * ids, and this is another process's. */
	if (!gpu->context_events && !gpu->entry.risen && own_figure(&reading, &figure))
		distrust(gpu);
	ledger_verify(&gpu->entry);
	bool trusted = !gpu->distrusted, first = gpu->entry.ledger && !ledger_contexts(&gpu->entry).smallest;
	unlock();
	if (first)
		warn_of_earlier_ledger(gpu, &reading.list);
	apply_reading(gpu, &reading);
	return trusted;
}

COLD uint64_t survey_new_context(struct gpu *gpu, uint64_t reserved)
{
	struct reading reading;
	if (!read_card(gpu, NULL, &reading))
		return 0;
	uint32_t pid_namespace = own_pid_namespace();
	uint64_t figure, bytes = 0;
	lock();
	ledger_verify(&gpu->entry);
	bool named = own_figure(&reading, &figure);
	if (named && !figure) {
		distrust(gpu); /* every real context takes something */
	} else if (named) {
		publish_pid(gpu, pid_namespace);
		if (undisturbed(gpu, &reading, 1))
			bytes = minus(figure, minus(reading.held, reserved));
	}
	unlock();
	process_list_close(&reading.list);
	return bytes;
}
