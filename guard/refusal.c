#include "refusal.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "budget.h"
#include "lock.h"
#include "message.h"
#include "peak.h"
#include "sizes.h"
#include "speed.h"
#include "symbols.h"

enum { LONGEST_REFUSAL = 512 };

static _Atomic bool told;
COLD_DATA static char unclaimed[LONGEST_REFUSAL]; /* the latest refusal, until the hook takes it */

void refusals_forget(void)
{
	told = false;
	*unclaimed = '\0';
}

struct remedy {
	char text[64 + NAME_SIZE];
};

/* The words of remedy() in shardguard/requests.py. `held` shards were too few, whatever the sum says now. */
static struct remedy remedy(const struct gpu *gpu, uint64_t needed, uint64_t held)
{
	const struct share *share = gpu->limits.share;
	uint64_t memory = share->memory ?: gpu->device.memory ?: 1;
	uint64_t shards = (uint64_t)(((unsigned __int128)least(needed, memory) * share->total + memory - 1) / memory);
	struct remedy said;

	shards = most(shards, held + 1);
	if (needed > memory || shards > share->total)
		snprintf(said.text, sizeof said.text, "even the whole GPU is too small");
	else if (shards == share->total && *plan.gres)
		snprintf(said.text, sizeof said.text, "only a whole GPU would do: --gres=gpu%.80s:1",
			 plan.gres + strlen("shard"));
	else if (shards == share->total)
		snprintf(said.text, sizeof said.text, "only a whole GPU would do");
	else if (*plan.gres)
		snprintf(said.text, sizeof said.text, "ask for --gres=%s:%" PRIu64, plan.gres, shards);
	else
		snprintf(said.text, sizeof said.text, "ask for %" PRIu64 " shards of this GPU", shards);
	return said;
}

COLD CUresult budget_refuse(struct gpu *gpu, uint64_t bytes, const char *what)
{
	const struct limits *limits = &gpu->limits;
	struct use use = budget_use(gpu);
	lock();
	uint64_t context = plus(gpu->entry.note.context ?: ledger_contexts(&gpu->entry).smallest ?: limits->context,
				gpu->excess);
	unlock();
	bool by_step = minus(limits->step, use.step) < minus(limits->job, use.job);
	uint64_t shards = by_step ? limits->share->step : limits->share->job, held = by_step ? use.step : use.job;
	uint64_t needed = plus(held, bytes);
	char line[LONGEST_REFUSAL];

	snprintf(line, sizeof line,
		 "refused %s%s on GPU %d: this %s's budget there is %s (%" PRIu64 " of %" PRIu64 " shards), "
		 "and its processes hold %s, counting %s for each CUDA context; it needed at least %s; %s",
		 size_text(bytes).text, what, gpu->device.ordinal, by_step ? "step" : "job",
		 size_text(by_step ? limits->step : limits->job).text, shards, limits->share->total,
		 size_text(held).text, size_text(context).text, size_text(needed).text, remedy(gpu, needed, shards).text);
	peak_flag(gpu, RAN_OUT);
	lock();
	strcpy(unclaimed, line);
	unlock();
	if (!atomic_exchange(&told, true))
		say("%s", line);
	return CUDA_ERROR_OUT_OF_MEMORY;
}

/* For the Python hook, which adds it to the framework's exception: the latest refusal since the last call, or "".
 * The result is whether the process has told of any. */
EXPORT int shardguard_refusal(char *line, size_t size)
{
	if (!told)
		return false;
	lock();
	snprintf(line, size, "%s", unclaimed);
	*unclaimed = '\0';
	unlock();
	return true;
}
