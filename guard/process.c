/* The start of a process's accounts, and their new start in a child. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "accounts.h"

#define PLAN_VARIABLE "SHARDGUARD_PLAN"
#define LEDGER_VARIABLE "SHARDGUARD_LEDGER"

static _Atomic enum { UNDECIDED, IDLE, GUARDING } mode;
static struct gpu gpus[2 * MAX_GPUS]; /* room for cards, and for their MIG instances */
static size_t gpu_count;
struct gpu *_Atomic gpus_by_ordinal[MAX_GPUS];

/* MPICH's mpiexec starts a step on every node, and then overwrites each rank's variables with its own, which
 * are the first node's. Only names that mpiexec does not have survive. So a numbered step N also has
 * SHARDGUARD_PLAN_N and SHARDGUARD_LEDGER_N, and those of a later step than SHARDGUARD_PLAN's take its place. */
static bool read_plan(void)
{
	const char *text = getenv(PLAN_VARIABLE);
	if (!text || !*text)
		return false;
	const char *fault = plan_parse(text, &plan);
	char ledger[64] = LEDGER_VARIABLE;
	int64_t latest = plan.number;
	for (char **variable = environ; *variable; variable++) {
		if (strncmp(*variable, PLAN_VARIABLE "_", strlen(PLAN_VARIABLE "_")))
			continue;
		const char *suffix = *variable + strlen(PLAN_VARIABLE "_"), *equals = strchr(suffix, '=');
		int64_t step = equals && equals[1] ? step_number(suffix, (size_t)(equals - suffix)) : -1;
		if (step > latest) {
			fault = plan_parse(equals + 1, &plan);
			snprintf(ledger, sizeof ledger, LEDGER_VARIABLE "_%lld", (long long)(latest = step));
		}
	}
	if (fault)
		say("the driver layer is off, because SHARDGUARD_PLAN is damaged: %s", fault);
	ledger_locate(getenv(ledger));
	return !fault;
}

/* A child holds none of its parent's GPU memory, so it starts afresh, and trusts nothing that another thread
 * may have been changing. The lock is not taken before a fork: a program's own atfork handler may then wait
 * for a thread that needs it. */
static void start_child(void)
{
	records_forget();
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
	lock();
	if (mode == UNDECIDED)
		mode = read_plan() ? GUARDING : IDLE;
	unlock();
}

bool guarding(void)
{
	if (mode == UNDECIDED)
		decide();
	return mode == GUARDING;
}

/* For the Python hook, which must not take a share of a total that is already the budget. */
EXPORT int shardguard_view(void)
{
	return guarding() && plan.view;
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
	return &gpus[gpu_count++];
}
