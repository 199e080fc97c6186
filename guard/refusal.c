/* What the user is told of memory that the budget or a full card refuses, or that cannot be counted. */
#include "accounts.h"

enum { LONGEST_REFUSAL = 640 };

/* Under the lock. */
static unsigned told; /* the kinds of refusal, as flags of the summary */
static struct gpu *undecided; /* where the latest refusal was, if the driver may yet get the memory */
static struct gpu *stuck; /* where a refusal stands, until the process gets more memory */
static uint64_t latest_need; /* 0: the card was full */
COLD_DATA static char latest[LONGEST_REFUSAL]; /* its line, until the hook takes it */
static __thread uint64_t awaited; /* the bytes of this thread's undecided refusal, or 0 */

void refusals_forget(void)
{
	told = 0;
	*latest = '\0';
	awaited = 0;
	undecided = stuck = NULL;
}

struct words {
	char text[96 + 2 * NAME_SIZE];
};

/* "3.5 GiB", "200 MiB" or "512 bytes". */
static struct words size_text(uint64_t bytes)
{
	struct words size;
	int shift = bytes >> 30 ? 30 : bytes >> 20 ? 20 : 0;
	unsigned long whole = bytes >> shift, tenths = (bytes - (whole << shift)) * 10 >> shift;
	snprintf(size.text, sizeof size.text, "%lu%s%.0lu %s", whole, tenths ? "." : "", tenths,
		 shift == 30 ? "GiB" : shift == 20 ? "MiB" : "bytes");
	return size;
}

/* The words of remedy() in shardguard/sizing/requests.py. `held` shards were too few, whatever the sum says now. */
static struct words remedy(const struct gpu *gpu, uint64_t needed, uint64_t held)
{
	const struct share *share = gpu->limits.share;
	uint64_t memory = share->memory ?: gpu->device.memory, total = share->total, by_size = plan.by_size;
	bool moves = (needed > memory || held >= total) && plan.larger_memory >> 30;
	if (moves) {
		memory = plan.larger_memory, held = 0, by_size = by_size ?: !plan.larger_total;
		total = by_size ? memory >> 30 : plan.larger_total;
		needed = plus(needed, by_size * plan.headroom); /* so that the size is no less than the need */
	}
	uint64_t shards = (uint64_t)(((unsigned __int128)least(needed, memory) * total + memory - 1) / memory);
	shards = shards > held ? shards : held + 1;
	if (needed > memory || shards > total)
		return (struct words){"even the whole GPU is too small"};

	struct words said = {"ask for "};
	if (moves)
		snprintf(said.text, sizeof said.text, "only a larger GPU would do, such as %s: ", plan.larger);
	else if (shards == total)
		strcpy(said.text, by_size || *plan.gres ? "only a whole GPU would do: " : "only a whole GPU would do");
	char *flag = strchr(said.text, '\0');
	const char *colon = moves ? ":" : "", *type = moves ? plan.larger : plan.gres + strlen("shard");
	uint64_t part = (uint64_t)((unsigned __int128)memory * shards / total) / (by_size ?: 1);
	if (by_size)
		snprintf(flag, 48, "--shard-mem=%luM", (part - least(plan.headroom, part - part / 2)) >> 20);
	else if (*plan.gres)
		snprintf(flag, 40 + NAME_SIZE, "--gres=%s%s%.79s:%lu", shards < total ? "shard" : "gpu", colon, type,
			 shards < total ? shards : 1);
	else if (shards < total)
		snprintf(flag, 48, "%lu shards of this GPU", shards);
	return said;
}

/* " (3.4 GiB in process 1234, python)", for another process that holds more than this one. Else "". */
LOCKED static struct words larger_process(const struct gpu *gpu, bool in_step)
{
	struct holders holders = ledger_holders(&gpu->entry, in_step);
	struct words said = {""};
	char path[32], name[16] = "";
	if (!holders.pid)
		return said;
	snprintf(path, sizeof path, "/proc/%u/comm", holders.pid);
	long fd = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
	for (long i = fd < 0 ? 0 : syscall(SYS_read, fd, name, sizeof name - 1); i-- > 0;)
		name[i] = name[i] == '\n' ? '\0' : name[i] < ' ' || name[i] > '~' ? '?' : name[i];
	if (fd >= 0)
		syscall(SYS_close, fd);
	snprintf(said.text, sizeof said.text, " (%.24s in process %u%s%s)", size_text(holders.most).text, holders.pid,
		 *name ? ", " : "", name);
	return said;
}

/* Right after the refusal, so the last look at the others was the one that decided it. */
LOCKED static void describe(const struct gpu *gpu, uint64_t bytes)
{
	const struct limits *limits = &gpu->limits;
	bool by_step = minus(limits->step, gpu->others.step) < minus(limits->job, gpu->others.job);
	uint64_t shards = by_step ? limits->share->step : limits->share->job;
	uint64_t held = plus(gpu->entry.held, by_step ? gpu->others.step : gpu->others.job), needed = plus(held, bytes);
	latest_need = needed;
	snprintf(latest, sizeof latest,
		 "refused %.24s on GPU %d: this %s's budget there is %.24s (%lu of %lu shards), "
		 "and its processes hold %.24s%.72s, CUDA contexts included; it needed at least %.24s; %s",
		 size_text(bytes).text, gpu->ordinal, by_step ? "step" : "job",
		 size_text(by_step ? limits->step : limits->job).text, shards, limits->share->total,
		 size_text(held).text, larger_process(gpu, by_step).text, size_text(needed).text,
		 remedy(gpu, needed, shards).text);
}

LOCKED static void describe_full_card(const struct gpu *gpu, uint64_t bytes)
{
	latest_need = 0;
	snprintf(latest, sizeof latest,
		 "GPU %d is full and refused %.24s, although that is within this job's budget of %.24s; "
		 "others hold more than their shares, unless a program of this job escapes its cap; tell the admin",
		 gpu->ordinal, size_text(bytes).text, size_text(gpu->limits.job).text);
}

COLD void note_need(struct gpu *gpu, uint64_t need)
{
	peak_flag(gpu, RAN_OUT);
	LOCK_FOR_SCOPE();
	struct ledger_tally *tally = ledger_tally(&gpu->entry);
	tally->need = need;
	tally->stuck += !stuck;
	if (gpu->entry.ledger) /* or else it would take back another process's count, once it has a ledger */
		stuck = gpu;
}

LOCKED COLD static void recover(void)
{
	struct ledger_tally *tally = ledger_tally(&stuck->entry);
	if (tally->stuck)
		tally->stuck--;
	stuck = NULL;
}

void refusals_conclude(void)
{
	struct gpu *gpu = undecided;
	char line[LONGEST_REFUSAL];
	uint64_t need = latest_need;
	unsigned kind = need ? RAN_OUT : CROWDED_OUT;
	if (!gpu)
		return unlock();
	strcpy(line, told & kind ? "" : latest);
	told |= kind;
	undecided = NULL;
	unlock();
	need ? note_need(gpu, need) : peak_flag(gpu, kind);
	if (*line)
		say("%s", line);
}

COLD void note_refusal(struct gpu *gpu, uint64_t bytes, enum refusal how)
{
	awaited = how == FINAL || awaited ? 0 : bytes;
	lock();
	(how == BY_CARD ? describe_full_card : describe)(gpu, bytes);
	undecided = gpu;
	awaited ? unlock() : refusals_conclude();
}

void note_grant(uint64_t bytes)
{
	if (!LIKELY(!stuck))
		recover();
	if (LIKELY(!awaited) || bytes < awaited)
		return;
	if (undecided)
		*latest = '\0';
	undecided = NULL;
	awaited = 0;
}

/* For the Python hook, which adds it to the framework's exception: the latest refusal since the last call, or "".
 * The result is whether the process has told of any. */
EXPORT int shardguard_refusal(char *line, size_t size)
{
	LOCK_FOR_SCOPE();
	if (!told)
		return false;
	snprintf(line, size, "%s", latest);
	*latest = '\0';
	return true;
}

COLD void report_uncounted(void)
{
	ledger_mark_missed();
	SAY_ONCE("the driver layer cannot count this process's GPU memory with this driver, so only its plain "
		 "allocations are held; an admin can test the layers with `shardguard check --job`");
}
