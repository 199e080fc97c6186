/* The start of a process's accounts, and their new start in a child. */
#include "accounts.h"

char *inherited[3];
static _Atomic enum { UNDECIDED, IDLE, GUARDING } mode;
COLD_DATA static struct gpu gpus[2 * MAX_GPUS]; /* room for cards, and for their MIG instances */
static size_t gpu_count;
static pid_t owner; /* of `gpus`, until it exits. A child of vfork shares them. */
struct gpu *_Atomic gpus_by_ordinal[MAX_GPUS];

/* MPICH's mpiexec starts a step on every node, and then overwrites each rank's variables with its own, which
 * are the first node's. Only names that mpiexec does not have survive. So a numbered step N also has
 * SHARDGUARD_PLAN_N and SHARDGUARD_LEDGER_N, and those of a later step than SHARDGUARD_PLAN's take its place. */
struct job_variables find_plan(char *const env[])
{
	struct job_variables found = {find_value(env, PLAN_VARIABLE), find_value(env, LEDGER_VARIABLE)};
	int64_t latest = plan_number(found.plan ?: "", "step=", -1);
	for (char *const *variable = env; found.plan && *found.plan && *variable; variable++) {
		if (**variable != 'S' || strncmp(*variable, PLAN_VARIABLE "_", strlen(PLAN_VARIABLE "_")))
			continue;
		const char *suffix = *variable + strlen(PLAN_VARIABLE "_"), *equals = strchr(suffix, '=');
		uint64_t step;
		bool is_copy = equals && equals[1] && read_count(suffix, "=", &step) && step <= UINT32_MAX;
		if (is_copy && (int64_t)step > latest) {
			char ledger[64];
			snprintf(ledger, sizeof ledger, LEDGER_VARIABLE "_%lld", (long long)(latest = (int64_t)step));
			found = (struct job_variables){equals + 1, find_value(env, ledger)};
		}
	}
	return found;
}

/* A program that has cleared its environment is still held. An empty plan turns the library off. */
static bool read_plan(void)
{
	struct job_variables given = find_plan(environ), first = find_plan(inherited);
	if (!given.plan || (!given.ledger && first.plan && !strcmp(given.plan, first.plan)))
		given = first;
	if (!given.plan || !*given.plan)
		return false;
	const char *fault = plan_parse(given.plan, &plan);
	if (fault)
		say("the driver layer is off, because SHARDGUARD_PLAN is damaged: %s", fault);
	ledger_path = kept_text("", given.ledger, LONGEST_STRING) ?: "";
	return !fault;
}

/* A child holds none of its parent's GPU memory, so it starts afresh, and trusts nothing that another thread
 * may have been changing. The lock is not taken before a fork: a program's own atfork handler may then wait
 * for a thread that needs it. */
static void start_child(void)
{
	holdings_forget();
	refusals_forget();
	gpu_count = 0;
	memset(gpus_by_ordinal, 0, sizeof gpus_by_ordinal);
	unlock();
}

COLD static void decide(void)
{
	static _Atomic bool watches_forks;
	/* glibc's takes a fourth argument, and musl has only the second. */
	int (*at_fork)(void *, void *, void (*)(void), void *) =
		next_definition("__register_atfork") ?: next_definition("pthread_atfork");
	if (at_fork && !atomic_exchange(&watches_forks, true))
		at_fork(NULL, NULL, start_child, NULL);
	LOCK_FOR_SCOPE();
	if (mode == UNDECIDED)
		mode = read_plan() ? GUARDING : IDLE;
}

bool guarding(void)
{
	if (mode == UNDECIDED)
		decide();
	return mode == GUARDING;
}

/* exit may come from a signal handler, so this never waits for the lock. */
__attribute__((destructor)) static void finish(void)
{
	if (!owner || owner != getpid() || !try_lock())
		return;
	owner = 0;
	for (struct gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++)
		if (gpu->entry.own_peak)
			ledger_tally(&gpu->entry)->unfinished--;
	refusals_conclude();
}

/* The forked workers of Python's multiprocessing end so, without destructors. */
EXPORT void _exit(int status)
{
	if (!status)
		finish();
	NEXT(_exit)(status);
	for (;;)
		syscall(SYS_exit_group, status);
}

void measure_context(bool is_made)
{
	LOCK_FOR_SCOPE();
	for (struct gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++) {
		if (is_made && gpu->entry.held > gpu->before_context)
			gpu->context = gpu->entry.held - gpu->before_context;
		gpu->before_context = gpu->entry.held;
	}
}

struct gpu *gpu_enter(const struct device *device)
{
	for (struct gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++)
		if (!memcmp(gpu->device.uuid, device->uuid, UUID_SIZE))
			return gpu;
	struct limits limits = plan_limits(&plan, device);
	if (!limits.job || gpu_count == sizeof gpus / sizeof *gpus)
		return NULL;
	gpus[gpu_count] = (struct gpu){*device, limits, (int)(limits.share - plan.shares),
				       .entry = {.gpu = digest(device->uuid, UUID_SIZE), .step = plan.step}};
	gpus[gpu_count].contexts.gpu = ~gpus[gpu_count].entry.gpu;
	owner = getpid();
	return &gpus[gpu_count++];
}
