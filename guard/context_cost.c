/* A context is charged what NVML shows it to take, or else the flat headroom. Beforehand it reserves:
 *
 * 1. the flat headroom, where NVML does not answer;
 * 2. else the size of the smallest context that a living process of the job has made on the GPU;
 * 3. else a guess of twice the headroom, so that processes that race do not pass the budget together.
 *
 * Whoever does not fit beside a guess waits until it is settled. */
#include "context_cost.h"

#include "budget.h"
#include "claim.h"
#include "lock.h"
#include "sizes.h"
#include "survey.h"

#define FOR_A_CONTEXT " for a CUDA context"

static struct context_sizes job_contexts(struct gpu *gpu)
{
	lock();
	ledger_verify(&gpu->entry);
	struct context_sizes sizes = ledger_contexts(&gpu->entry);
	unlock();
	return sizes;
}

static uint64_t expected_size(struct gpu *gpu)
{
	return job_contexts(gpu).smallest ?: gpu->limits.context;
}

static void set_guessed(struct context_cost *cost, bool guessed)
{
	struct gpu *gpu = cost->gpu;
	if (cost->guessed == guessed)
		return;
	cost->guessed = guessed;
	lock();
	gpu->guessing += guessed ? 1 : -1;
	gpu->entry.note.guess_until = gpu->guessing ? monotonic_seconds() + LONGEST_GUESS : 0;
	ledger_verify(&gpu->entry);
	ledger_publish_note(&gpu->entry);
	unlock();
}

/* False where a size has become known, or where not even the flat headroom fits. */
static bool reserve_guess(struct context_cost *cost)
{
	struct gpu *gpu = cost->gpu;
	uint64_t guess = times(plan.headroom, 2), flat = gpu->limits.context;
	for (uint64_t deadline = monotonic_seconds() + LONGEST_GUESS; monotonic_seconds() < deadline;) {
		uint64_t left = budget_left(gpu);
		struct context_sizes others = job_contexts(gpu);
		if (others.smallest || (!others.guessing && left < flat))
			return false;
		cost->bytes = others.guessing ? guess : least(guess, left);
		set_guessed(cost, true); /* first, so that nobody is refused for it */
		if (budget_charge_now(gpu, cost->bytes))
			return true;
		set_guessed(cost, false);
		if (!budget_await_guesses(gpu) && !cost->bytes)
			return false;
	}
	return false;
}

static void count_starting(struct gpu *gpu, int change)
{
	lock();
	gpu->starting += (unsigned)change;
	gpu->context_events++;
	unlock();
}

bool context_reserve(struct context_cost *cost, struct gpu *gpu)
{
	*cost = (struct context_cost){.gpu = gpu};
	bool measurable = survey_before_context(gpu);
	if (!measurable || !reserve_guess(cost)) {
		cost->bytes = measurable ? expected_size(gpu) : gpu->limits.context;
		if (!charge_or_make_room(gpu, cost->bytes)) {
			budget_refuse(gpu, cost->bytes, FOR_A_CONTEXT);
			return false;
		}
	}
	count_starting(gpu, 1);
	return true;
}

static void finish_start(struct context_cost *cost)
{
	if (cost->finished)
		return;
	cost->finished = true;
	set_guessed(cost, false);
	count_starting(cost->gpu, -1);
	budget_confirm(cost->gpu);
}

void context_cancel(struct context_cost *cost)
{
	budget_credit(cost->gpu, cost->bytes);
	finish_start(cost);
}

static void publish_size(struct gpu *gpu, uint64_t bytes)
{
	lock();
	ledger_verify(&gpu->entry);
	gpu->entry.note.context = bytes;
	ledger_publish_note(&gpu->entry);
	unlock();
}

/* A guess that was too small does not wait for the others, which may be waiting for it. */
static bool recharge(struct context_cost *cost)
{
	struct gpu *gpu = cost->gpu;
	if (cost->needed <= cost->bytes) {
		budget_credit(gpu, cost->bytes - cost->needed);
	} else {
		uint64_t more = cost->needed - cost->bytes;
		if (!(cost->guessed ? budget_charge_now(gpu, more) : charge_or_make_room(gpu, more)))
			return false;
		budget_confirm(gpu);
	}
	cost->bytes = cost->needed;
	return true;
}

bool context_settle(struct context_cost *cost)
{
	struct gpu *gpu = cost->gpu;
	uint64_t measured = survey_new_context(gpu, cost->bytes);
	cost->needed = measured ?: gpu->limits.context;
	publish_size(gpu, cost->needed);
	if (!recharge(cost))
		return false;
	finish_start(cost);
	if (measured)
		return true;
	/* Other threads may have spoilt the measurement. A survey then charges the rest as excess. */
	survey(gpu, NULL);
	lock();
	bool has_excess = gpu->excess;
	unlock();
	return !has_excess || !budget_exceeded(gpu, 0);
}

CUresult context_refuse(struct context_cost *cost)
{
	lock();
	context_credit(cost->gpu, cost->bytes);
	unlock();
	finish_start(cost);
	return budget_refuse(cost->gpu, cost->needed, FOR_A_CONTEXT);
}

uint64_t context_charge_flat(struct gpu *gpu)
{
	budget_exchange(gpu, 0, gpu->limits.context);
	gpu->context_events++;
	return gpu->limits.context;
}

/* The excess of a context that lives on comes back at the next survey, which is then due. */
void context_credit(struct gpu *gpu, uint64_t bytes)
{
	budget_exchange(gpu, plus(bytes, gpu->excess), 0);
	gpu->excess = 0;
	gpu->most_room = UINT64_MAX;
	gpu->context_events++;
}
