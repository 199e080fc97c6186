#include "budget.h"

#include "lock.h"
#include "peak.h"
#include "sizes.h"
#include "speed.h"
#include "survey.h"

enum { COLLISIONS = 32 };

static struct use use_by_others(struct gpu *gpu)
{
	struct use use = ledger_others(&gpu->entry);
	gpu->others = use.job;
	return (struct use){plus(use.job, gpu->unpublished.job), plus(use.step, gpu->unpublished.step)};
}

/* Reads the other processes' slots, and says whether this process may hold so many more bytes. */
static bool fits(struct gpu *gpu, uint64_t bytes)
{
	struct use others = use_by_others(gpu);
	gpu->ceiling = least(minus(gpu->limits.job, others.job), minus(gpu->limits.step, others.step));
	return plus(gpu->entry.held, bytes) <= gpu->ceiling;
}

static bool fits_among_the_living(struct gpu *gpu, uint64_t bytes)
{
	ledger_verify(&gpu->entry);
	if (fits(gpu, bytes))
		return true;
	ledger_reap(&gpu->entry);
	return fits(gpu, bytes);
}

static uint64_t room(const struct gpu *gpu)
{
	return minus(gpu->ceiling, gpu->entry.held);
}

/* The job nears its budget when it is past half of it, and has used up an eighth of the most room that it had
 * since the last survey. A loop that frees what it takes therefore causes none, unless it takes that much. */
static bool survey_due(struct gpu *gpu, uint64_t room_before, uint64_t bytes)
{
	uint64_t left = minus(room_before, bytes);
	gpu->most_room = most(gpu->most_room, room_before);
	return gpu->card && left < gpu->limits.step / 2 && left < gpu->most_room - gpu->most_room / 8;
}

/* Publishes the request before it reads the others' slots, so that of two that collide, one sees the other. */
static bool take(struct gpu *gpu, uint64_t bytes, bool surveyed)
{
	struct ledger_entry *entry = &gpu->entry;
	ledger_publish(entry, entry->held + bytes);
	if (!fits(gpu, 0) || (!surveyed && survey_due(gpu, room(gpu) + bytes, bytes))) {
		ledger_publish(entry, entry->held - bytes);
		return false;
	}
	gpu->unconfirmed++;
	return true;
}

/* A request is published only if it seems to fit, so that a hopeless one never crowds out another. If it no
 * longer fits then, it has collided with another process's; both step back, for different times. */
COLD bool budget_charge_now(struct gpu *gpu, uint64_t bytes)
{
	for (int attempt = 1; attempt <= COLLISIONS; attempt++) {
		lock();
		bool hopeful = fits_among_the_living(gpu, bytes), granted = hopeful && take(gpu, bytes, true);
		long place = gpu->entry.index % 16;
		unlock();
		if (granted || !hopeful)
			return granted;
		nap(place * attempt);
	}
	return false;
}

COLD bool budget_await_guesses(struct gpu *gpu)
{
	bool waited = false;
	for (uint64_t deadline = monotonic_seconds() + LONGEST_GUESS; monotonic_seconds() < deadline; waited = true) {
		lock();
		ledger_verify(&gpu->entry);
		if (waited)
			ledger_reap(&gpu->entry);
		bool guessing = ledger_contexts(&gpu->entry).guessing;
		unlock();
		if (!guessing)
			break;
		nap(2 * NAPS_PER_MILLISECOND);
	}
	return waited;
}

static bool charge_after_survey(struct gpu *gpu, uint64_t bytes)
{
	survey(gpu, NULL);
	bool granted = budget_charge_now(gpu, bytes);
	lock();
	gpu->most_room = room(gpu);
	unlock();
	return granted;
}

/* A survey that raced with other processes may count memory twice, so it takes two to refuse. */
COLD static bool charge_slowly(struct gpu *gpu, uint64_t bytes)
{
	lock();
	bool granted = fits_among_the_living(gpu, bytes) && take(gpu, bytes, false);
	unlock();
	if (granted || charge_after_survey(gpu, bytes))
		return true;
	budget_await_guesses(gpu);
	return charge_after_survey(gpu, bytes);
}

/* The fast path makes no system call, and reads the others' slots once. */
bool budget_charge(struct gpu *gpu, uint64_t bytes)
{
	lock();
	ledger_check(&gpu->entry);
	bool granted = bytes <= room(gpu) && take(gpu, bytes, false);
	unlock();
	return granted || charge_slowly(gpu, bytes);
}

void budget_confirm(struct gpu *gpu)
{
	lock();
	gpu->unconfirmed--;
	peak_review(gpu);
	unlock();
}

void budget_exchange(struct gpu *gpu, uint64_t credit, uint64_t charge)
{
	if (credit == charge)
		return;
	ledger_check(&gpu->entry);
	ledger_publish(&gpu->entry, plus(minus(gpu->entry.held, credit), charge));
	if (charge > credit)
		peak_review(gpu);
}

void budget_credit(struct gpu *gpu, uint64_t bytes)
{
	lock();
	budget_exchange(gpu, bytes, 0);
	unlock();
}

static bool past_ceiling(struct gpu *gpu, uint64_t tolerance)
{
	lock();
	bool past = !fits_among_the_living(gpu, 0) && gpu->entry.held > plus(gpu->ceiling, tolerance);
	unlock();
	return past;
}

bool budget_exceeded(struct gpu *gpu, uint64_t tolerance)
{
	if (!past_ceiling(gpu, tolerance))
		return false;
	budget_review(gpu);
	return past_ceiling(gpu, tolerance);
}

void budget_review(struct gpu *gpu)
{
	budget_await_guesses(gpu);
	survey(gpu, NULL);
}

struct use budget_use(struct gpu *gpu)
{
	lock();
	ledger_verify(&gpu->entry);
	ledger_reap(&gpu->entry);
	struct use others = use_by_others(gpu);
	uint64_t own = gpu->entry.held;
	unlock();
	return (struct use){plus(others.job, own), plus(others.step, own)};
}

uint64_t budget_left(struct gpu *gpu)
{
	struct use use = budget_use(gpu);
	return least(minus(gpu->limits.job, use.job), minus(gpu->limits.step, use.step));
}
