/*
 * All that needs Slurm's private symbols, since SPANK has no call that reads or changes a request: --shard-mem=SIZE
 * in srun, sbatch and salloc, which shardguard/sizing/shard_mem.py turns into a request; and `grow`'s output.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <slurm/slurm.h>

#include "plugin.h"

/* The first line of its input is our folder, which would need quoting here. */
#define COMMAND \
	"exec '" PYTHON "' -ISBc \"import os, sys; " \
	"sys.path.insert(0, os.fsdecode(sys.stdin.buffer.readline()[:-1]) + '/python'); " \
	"from shardguard.sizing import shard_mem; shard_mem.main()\""
#define CARRIER "_SLURM_SPANK_OPTION_shardguard_shard_mem"

static char *size; /* for the part of the job whose options are being read */

/* Slurm ignores the failure of an optional plugin's hook, and would submit the job without a GPU. */
static _Noreturn void refuse(const char *problem, const char *cause)
{
	slurm_error("shardguard: --shard-mem %s: %s; use --gres, from `shardguard fit SIZE --flags`", problem, cause);
	exit(1);
}

static int on_size(int id, const char *value, int remote)
{
	(void)id, (void)remote;
	if (strcmp(program_invocation_short_name, "scrontab") == 0)
		refuse("does not work in scrontab", "it lets no plugin change a job");
	return (size = strdup(value ? value : "")) ? 0 : -1;
}

void shard_mem_register(spank_t spank)
{
	static struct spank_option flag = {
		.name = "shard-mem", .arginfo = "SIZE", .has_arg = 1, .cb = on_size,
		.usage = "ask for enough shards for this much GPU memory on each node, such as 10G",
	};

	spank_option_register(spank, &flag);
}

static void *private_symbol(const char *name)
{
	void *found = dlsym(RTLD_DEFAULT, name);

	if (!found)
		refuse("does not work with this Slurm", "it does not export its options");
	return found;
}

static void tell(FILE *python, const char *name, const char *value)
{
	fprintf(python, "%s%c%s%c", name, 0, value ?: "", 0);
}

static char *next_field(FILE *answer)
{
	char *field = NULL;

	if (getdelim(&field, &(size_t){ 0 }, 0, answer) < 0)
		exit(1); /* Python has said why */
	return field;
}

/* While Python starts. For 5,000 nodes, sinfo after that would double the user's wait. */
static void list_nodes(FILE *to)
{
	partition_info_msg_t *partitions;
	node_info_msg_t *nodes;

	if (slurm_load_partitions(0, &partitions, SHOW_ALL) || slurm_load_node(0, &nodes, SHOW_ALL | SHOW_DETAIL))
		refuse("cannot list the nodes", slurm_strerror(errno));
	for (uint32_t i = 0; i < partitions->record_count; i++)
		if (partitions->partition_array[i].flags & PART_FLAG_DEFAULT)
			tell(to, "default", partitions->partition_array[i].name);
	slurm_populate_node_partitions(nodes, partitions);
	fprintf(to, "listing%c", 0);
	for (node_info_t *node = nodes->node_array; node < nodes->node_array + nodes->record_count; node++)
		if (node->name && node->partitions)
			fprintf(to, "%s %s %s %s %s\n", node->name, node->partitions, node->gres ?: "",
				node->gres_used ?: "", node->features ?: "");
}

/* Nothing is freed: this happens once for each part of a job, in a command that soon ends. */
void shard_mem_apply(spank_t spank, const char *option, int count, char **words)
{
	/* Slurm has just stored the option for the job's later parts and its inner commands. It is not theirs. */
	unsetenv(CARRIER);
	spank_job_control_unsetenv(spank, CARRIER);
	if (spank_context() != S_CTX_LOCAL || !getenv("SLURM_JOB_ID"))
		unsetenv(ASKED_VARIABLE);
	if (!size)
		return;

	bool (*next_set)(void *, char **name, char **value, size_t *) = private_symbol("slurm_option_get_next_set");
	int (*set)(void *, const char *name, const char *value, bool early) = private_symbol("slurm_option_set");
	bool (*reset)(void *, const char *name) = private_symbol("slurm_option_reset");
	char *(*get)(void *, const char *name) = private_symbol("slurm_option_get");
	char *opt = private_symbol("opt"), *name, *value;
	int fd = fcntl(memfd_create("answer", MFD_CLOEXEC), F_DUPFD, 3); /* a daemon may have closed 0 to 2 */
	FILE *answer = fdopen(fd, "r"), *python = answer ? popen(COMMAND, "w") : NULL;

	if (!python)
		refuse("cannot run " PYTHON, strerror(errno));
	dprintf(fileno(python), "%s\nanswer%c%d%c", library_dir(), 0, fd, 0);
	tell(python, "size", size);
	tell(python, "option", option);
	/* srun sets this for each part of a step, without marking it as set. */
	tell(python, "het-group", spank_context() == S_CTX_LOCAL ? get(opt, "het-group") : NULL);
	for (size_t place = 0; next_set(opt, &name, &value, &place);)
		tell(python, name, value);
	for (int i = 0; i < count; i++)
		tell(python, "word", words[i]);
	list_nodes(python);
	pclose(python); /* its status is lost where the caller ignores SIGCHLD */
	for (name = next_field(answer); strcmp(name, ASKED_VARIABLE) != 0; name = next_field(answer))
		if (!*(value = next_field(answer)))
			reset(opt, name);
		else if (set(opt, name, value, false) != 0)
			refuse("does not work with this Slurm", "it refused the request");
	setenv(ASKED_VARIABLE, next_field(answer), 1);
	fclose(answer);
	size = NULL;
}

/* The default for --open-mode, in this slurmstepd alone. Slurm opens the output before it tells of a restart. */
void append_to_output(void)
{
	slurm_conf_t *conf = dlsym(RTLD_DEFAULT, "slurm_conf");

	if (conf)
		conf->job_file_append = 1;
}
