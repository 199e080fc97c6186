/*
 * The hooks that Slurm calls. Each returns success whatever happens, since a failure in most of them
 * drains the node.
 */
#include <stdio.h>
#include <string.h>

#include "option.h"
#include "plugin.h"

SPANK_PLUGIN(shardguard, 1)

static struct step step;
static char option[OPTION_LONGEST + 1];
static int options_given;

/* If plugstack.conf lists the plugin twice, Slurm calls each hook twice. The first line counts. */
static bool is_first(bool *done)
{
	bool first = !*done;

	*done = true;
	return first;
}

static int on_option(int id, const char *value, int remote)
{
	(void)id;
	/* A bad value that gets past the client reaches the policy, which warns and still caps. */
	if (!remote && !option_is_valid(value)) {
		slurm_error("shardguard: --shardguard takes " OPTION_VALUES);
		return -1;
	}
	snprintf(option, sizeof option, "%s", value ? value : "");
	options_given++;
	return 0;
}

static struct spank_option flag = {
	.name = "shardguard",
	.arginfo = "off|on|quiet|procs=N|layers=A+B|grow[=SIZE]",
	.usage = "GPU memory cap of shard jobs: opt out (off) or back in (on), drop the notice and the receipt, say how many "
		 "processes share each GPU, choose the layers, or requeue a batch job that ran out with more shards "
		 "(grow); combine them with commas",
	.has_arg = 1,
	.cb = on_option,
};

int slurm_spank_init(spank_t spank, int count, char **words)
{
	static bool done;

	switch (is_first(&done) ? spank_context() : S_CTX_ERROR) {
	case S_CTX_LOCAL:
	case S_CTX_ALLOCATOR:
		client_init();
		spank_option_register(spank, &flag);
		shard_mem_register(spank);
		break;
	case S_CTX_REMOTE:
		spank_option_register(spank, &flag);
		shard_mem_register(spank); /* srun sends it along, and slurmstepd would log it as unknown */
		break;
	case S_CTX_SLURMD:
		config_read(&step.config, count, words);
		slurmd_start_agent(&step.config);
		break;
	default:
		break;
	}
	return ESPANK_SUCCESS;
}

int slurm_spank_init_post_opt(spank_t spank, int count, char **words)
{
	static bool done;

	if (spank_context() != S_CTX_REMOTE) {
		client_after_options(option, options_given);
		shard_mem_apply(spank, option, count, words);
	} else if (is_first(&done)) {
		config_read(&step.config, count, words);
		stepd_begin(&step, spank, option);
	}
	return ESPANK_SUCCESS;
}

int slurm_spank_task_init(spank_t spank, int count, char **words)
{
	static bool done;

	(void)count, (void)words;
	if (is_first(&done))
		task_apply_policy(&step, spank);
	return ESPANK_SUCCESS;
}

int slurm_spank_task_exit(spank_t spank, int count, char **words)
{
	(void)count, (void)words;
	stepd_task_exit(&step, spank);
	return ESPANK_SUCCESS;
}

int slurm_spank_exit(spank_t spank, int count, char **words)
{
	(void)spank, (void)count, (void)words;
	if (spank_context() == S_CTX_REMOTE)
		stepd_exit(&step);
	return ESPANK_SUCCESS;
}
