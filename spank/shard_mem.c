/*
 * --shard-mem=SIZE in srun, sbatch and salloc. shardguard/sizing/shard_mem.py turns the size into a --gres,
 * in a process of its own, which only a command with that option starts.
 *
 * This is the only file that uses Slurm's private symbols: the command's own `opt`, and the functions through
 * which cli_filter plugins change it. Each release from 22.05 to 26.11 exports them. SPANK has no call that reads
 * or changes a request, and SBATCH_GRES can neither add to a --gres nor differ between a job's parts.
 */
#include <dlfcn.h>
#include <errno.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "plugin.h"

#define PROGRAM \
	"import sys; sys.path.insert(0, sys.argv[1] + '/python'); " \
	"from shardguard.sizing import shard_mem; shard_mem.main()"
#define CARRIER "_SLURM_SPANK_OPTION_shardguard_shard_mem"
#define INSTEAD "; ask with --gres=shard:N, which `shardguard fit SIZE --flags` prints"
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* The options of Slurm that bear on the answer. Older releases lack some. */
static const char *const READ[] = {
	"gres", "tres-per-task", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "partition", "nodelist",
	"exclude", "constraint", "nodes", "ntasks", "cluster", "clusters", "jobid",
};

static char *size; /* for the part of the job whose options are being read */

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

static void *private_symbol(const char *name)
{
	void *found = dlsym(RTLD_DEFAULT, name);

	if (!found)
		refuse("does not work with this Slurm", "it does not export its options");
	return found;
}

/* Gives what the command printed. If it refused, it has said why, and this exits. */
static const char *run(const char **command)
{
	static char answer[8192];
	posix_spawn_file_actions_t files;
	int error, output = memfd_create("gres", MFD_CLOEXEC);
	pid_t pid;

	posix_spawn_file_actions_init(&files);
	if ((error = output < 0 ? errno : posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO)) ||
	    (error = posix_spawn(&pid, PYTHON, &files, NULL, (char **)command, environ)))
		refuse("cannot run " PYTHON, strerror(error));
	posix_spawn_file_actions_destroy(&files);
	while (waitpid(pid, NULL, 0) < 0 && errno == EINTR)
		;
	/* The NUL marks a whole answer. The exit status is lost where the caller ignores SIGCHLD. */
	ssize_t length = pread(output, answer, sizeof answer, 0);
	if (length < 2 || answer[length - 1] != '\0')
		exit(1);
	close(output);
	return answer;
}

/* Slurm's strings are not freed: this happens once for each part of a job, in a command that soon ends. */
static const char *ask(void *opt, const char *option, int count, char **words)
{
	bool (*is_set)(void *, const char *) = private_symbol("slurm_option_isset");
	char *(*get)(void *, const char *) = private_symbol("slurm_option_get");
	const char *start[] = {
		PYTHON, "-I", "-B", "-c", PROGRAM, library_dir(), "size", size, "option", option,
		/* srun sets this for each part of a step, without marking it as set. */
		"het-group", spank_context() == S_CTX_LOCAL ? get(opt, "het-group") ?: "" : "",
	};
	const char *command[LENGTH(start) + 2 * LENGTH(READ) + count + 2], **next = command + LENGTH(start);

	memcpy(command, start, sizeof start);
	for (size_t i = 0; i < LENGTH(READ); i++)
		if (is_set(opt, READ[i])) {
			*next++ = READ[i];
			*next++ = get(opt, READ[i]) ?: "";
		}
	*next++ = "--";
	for (int i = 0; i < count; i++)
		*next++ = words[i];
	*next = NULL;
	return run(command);
}

void shard_mem_apply(spank_t spank, const char *option, int count, char **words)
{
	/* Slurm has just stored the option for the job's later parts and its inner commands. It is not theirs. */
	unsetenv(CARRIER);
	spank_job_control_unsetenv(spank, CARRIER);
	if (!size)
		return;

	void *opt = private_symbol("opt");
	int (*set)(void *, const char *name, const char *value, bool early) = private_symbol("slurm_option_set");

	if (set(opt, "gres", ask(opt, option, count, words), false) != 0)
		refuse("does not work with this Slurm", "it refused the --gres");
	free(size);
	size = NULL;
}
