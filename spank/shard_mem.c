/*
 * --shard-mem=SIZE in srun, sbatch and salloc. shardguard/commands/shard_mem.py turns the size into a --gres,
 * in a process of its own, which only a command with that option starts.
 *
 * SPANK has no call that changes a request. This uses the command's own `opt`, and the functions through
 * which Slurm's cli_filter plugins change it. Each release from 22.05 to 26.11 exports them.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "plugin.h"

#define PROGRAM \
	"import sys; sys.path.insert(0, sys.argv[1]); from shardguard.commands import shard_mem; shard_mem.main()"
#define CARRIER "_SLURM_SPANK_OPTION_shardguard_shard_mem"
#define INSTEAD "; ask with --gres=shard:N, which `shardguard fit SIZE --flags` prints"
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* The options of Slurm that bear on the answer. Older releases lack some. */
static const char *const READ[] = {
	"gres", "tres-per-task", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "partition", "nodelist",
	"exclude", "constraint", "nodes", "ntasks", "cluster", "clusters", "jobid",
};

static char *size; /* for the part of the job whose options are being read */
static struct {
	void *opt;
	bool (*is_set)(void *opt, const char *name);
	char *(*get)(void *opt, const char *name);
	int (*set)(void *opt, const char *name, const char *value, bool early);
} slurm;

static int on_size(int id, const char *value, int remote)
{
	(void)id;
	if (remote)
		return 0;
	free(size);
	return (size = strdup(value ? value : "")) ? 0 : -1;
}

void shard_mem_register(spank_t spank)
{
	static struct spank_option flag = {
		.name = "shard-mem",
		.arginfo = "SIZE",
		.usage = "ask for enough shards for this much GPU memory on each node, such as 10G",
		.has_arg = 1,
		.cb = on_size,
	};

	spank_option_register(spank, &flag);
}

/* Slurm ignores the failure of an optional plugin's hook, and would submit the job without a GPU. */
static _Noreturn void refuse(const char *problem, const char *cause)
{
	slurm_error("shardguard: --shard-mem %s: %s" INSTEAD, problem, cause);
	exit(1);
}

static char *fact(const char *name, const char *value)
{
	char *word;

	if (asprintf(&word, "%s=%s", name, value ? value : "") < 0)
		refuse("has failed", strerror(errno));
	return word;
}

/* Gives all that the command printed, which is nothing if it refused. It has then said why. */
static char *run(const char **command)
{
	posix_spawn_file_actions_t files;
	char *output = NULL;
	size_t room = 0;
	int ends[2], error;
	pid_t pid;

	if (pipe2(ends, O_CLOEXEC) != 0)
		refuse("has failed", strerror(errno));
	posix_spawn_file_actions_init(&files);
	posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
	posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0); /* that is the job's */
	if ((error = posix_spawn(&pid, PYTHON, &files, NULL, (char **)command, environ)))
		refuse("cannot run " PYTHON, strerror(error));
	posix_spawn_file_actions_destroy(&files);
	close(ends[1]);

	FILE *answer = fdopen(ends[0], "r");
	if (!answer)
		refuse("has failed", strerror(errno));
	ssize_t length = getdelim(&output, &room, '\0', answer);
	fclose(answer);
	while (waitpid(pid, NULL, 0) < 0 && errno == EINTR)
		;
	/* The NUL marks a whole answer. The exit status is lost where the caller ignores SIGCHLD. */
	return length > 1 && output[length - 1] == '\0' ? output : NULL;
}

/* Nothing here is freed: it happens once for each part of a job, in a command that soon ends. */
static char *ask(const char *option, int count, char **words)
{
	static char packages[PATH_MAX + 8];
	const char *start[] = {
		PYTHON, "-I", "-B", "-c", PROGRAM, packages, fact("size", size), fact("option", option),
		/* srun sets this for each part of a step, without marking it as set. */
		fact("het-group", spank_context() == S_CTX_LOCAL ? slurm.get(slurm.opt, "het-group") : NULL),
	};
	const char **command = calloc(LENGTH(start) + LENGTH(READ) + count + 2, sizeof *command);
	size_t next = LENGTH(start);

	if (!command)
		refuse("has failed", strerror(errno));
	snprintf(packages, sizeof packages, "%s/python", library_dir());
	memcpy(command, start, sizeof start);
	for (size_t i = 0; i < LENGTH(READ); i++)
		if (slurm.is_set(slurm.opt, READ[i]))
			command[next++] = fact(READ[i], slurm.get(slurm.opt, READ[i]));
	command[next++] = "--";
	for (int i = 0; i < count; i++)
		command[next++] = words[i];
	return run(command);
}

void shard_mem_apply(spank_t spank, const char *option, int count, char **words)
{
	/* Slurm has just stored the option for the job's later parts and its inner commands. It is not theirs. */
	unsetenv(CARRIER);
	spank_job_control_unsetenv(spank, CARRIER);
	if (!size)
		return;

	slurm.opt = dlsym(RTLD_DEFAULT, "opt");
	slurm.is_set = dlsym(RTLD_DEFAULT, "slurm_option_isset");
	slurm.get = dlsym(RTLD_DEFAULT, "slurm_option_get");
	slurm.set = dlsym(RTLD_DEFAULT, "slurm_option_set");
	if (!slurm.opt || !slurm.is_set || !slurm.get || !slurm.set)
		refuse("does not work with this Slurm", "it does not export its options");

	const char *gres = ask(option, count, words);
	if (!gres)
		exit(1);
	if (slurm.set(slurm.opt, "gres", gres, false) != 0)
		refuse("does not work with this Slurm", "it refused the --gres");
	free(size);
	size = NULL;
}
