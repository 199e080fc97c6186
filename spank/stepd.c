/* slurmstepd, as root, once per step and node: start a policy process early, and another at the step's end. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "option.h"
#include "plugin.h"

/* Growing must finish before the controller hears of the failure, and well within UnkillableStepTimeout. */
#define ENDING_PATIENCE_MS (step->may_grow && step->status ? 30000 : 1000)

/* All that root's part of the policy learns of the job's environment. It gets none that is longer than an option. */
static const char *const VARIABLES[] = { SHARDS_VARIABLE, TWIN_VARIABLE, CARRIER_VARIABLE, INHERITED_VARIABLE,
	INNER_VARIABLE, ASKED_VARIABLE, "SLURM_JOB_ID", "SLURM_JOB_GPUS", "SLURM_RESTART_COUNT", "SLURM_SUBMIT_HOST" };

static bool job_has(spank_t spank, const char *variable)
{
	char first[2];
	return spank_getenv(spank, variable, first, sizeof first) != ESPANK_ENV_NOEXIST;
}

static bool make_channels(struct step *step)
{
	void *page = MAP_FAILED;

	step->page_fd = memfd_create("shardguard", MFD_CLOEXEC);
	if (step->page_fd >= 0 && ftruncate(step->page_fd, sizeof *step->shared) == 0)
		page = mmap(NULL, sizeof *step->shared, PROT_READ | PROT_WRITE, MAP_SHARED, step->page_fd, 0);
	step->shared = page == MAP_FAILED ? NULL : page;
	return step->shared && socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, step->mailbox) == 0;
}

static bool describe(struct step *step, spank_t spank, const char *node, const char *flag)
{
	char stepd[PATH_MAX] = "", value[OPTION_LONGEST + 1];
	uid_t uid;
	gid_t gid, *groups = NULL;
	int group_count = 0;

	if (!(step->fact_writer = open_memstream(&step->facts, &step->facts_length)) ||
	    spank_get_item(spank, S_JOB_UID, &uid) != ESPANK_SUCCESS ||
	    spank_get_item(spank, S_JOB_GID, &gid) != ESPANK_SUCCESS)
		return false;
	step->node_fd = node_dir_open(step->config.state_dir, node);
	FACT("node_dir_errno=%d", step->node_fd < 0 ? errno : 0);
	FACT("state_dir=%s", step->config.state_dir);
	FACT("node=%s", node);
	FACT("job=%u", step->job_id);
	FACT("step=%s", step->name);
	FACT("tasks=%u", step->tasks);
	FACT("shards=%d", step->has_shards);
	FACT("flag=%s", flag);
	FACT("uid=%u", uid);
	FACT("gid=%u", gid);
	FACT("daemon_uid=%u", geteuid());
	FACT("stepd=%s", readlink("/proc/self/exe", stepd, sizeof stepd - 1) > 0 ? stepd : "");
	FACT("started_ms=%lld", now_ms());
	FACT("timeout_ms=%d", step->config.timeout_ms);
	spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &groups, &group_count);
	for (int i = 0; i < group_count; i++)
		FACT("group=%u", groups[i]);
	for (int i = 0; i < step->config.count; i++)
		FACT("word=%s", step->config.words[i]);
	for (size_t i = 0; i < sizeof VARIABLES / sizeof *VARIABLES; i++)
		if (spank_getenv(spank, VARIABLES[i], value, sizeof value) == ESPANK_SUCCESS)
			FACT("variable=%s=%s", VARIABLES[i], value);
	return !ferror(step->fact_writer);
}

/* Under --export=NONE, the job has the carrier but not sbatch's spare, and on Slurm 22.05 not the flag. */
static void begin_batch(struct step *step, spank_t spank, const char *flag)
{
	char value[OPTION_LONGEST + 1] = "";

	if (spank_getenv(spank, CARRIER_VARIABLE, value, sizeof value) == ESPANK_SUCCESS)
		spank_setenv(spank, SPARE_VARIABLE, value, 1);
	else
		spank_getenv(spank, TWIN_VARIABLE, value, sizeof value);
	if ((step->may_grow = strstr(*flag ? flag : value, "grow")))
		append_to_output();
}

void stepd_begin(struct step *step, spank_t spank, const char *flag)
{
	const char *node = getenv("SLURMD_NODENAME"); /* this process's own, which no job can set */
	uint32_t id = SLURM_EXTERN_CONT;

	spank_get_item(spank, S_JOB_STEPID, &id);
	step->has_shards = job_has(spank, SHARDS_VARIABLE);
	step->has_policy = id != SLURM_EXTERN_CONT && (step->has_shards || job_has(spank, "SHARDGUARD_WROTE") ||
						       job_has(spank, "SHARDGUARD_PLAN"));
	if (!step->has_policy)
		return;

	step->stepd = getpid();
	step->policy_fd = step->lifeline_fd = step->node_fd = -1;
	spank_get_item(spank, S_JOB_ID, &step->job_id);
	spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &step->tasks);
	if (id == SLURM_BATCH_SCRIPT || id == SLURM_INTERACTIVE_STEP) {
		strcpy(step->name, id == SLURM_BATCH_SCRIPT ? "batch" : "interactive");
		step->tasks = 1;
	} else {
		snprintf(step->name, sizeof step->name, "%u", id);
	}

	if (id == SLURM_BATCH_SCRIPT)
		begin_batch(step, spank, flag);
	if (!node)
		strcpy(step->fault, "Slurm gave no node name for this step");
	else if (!describe(step, spank, node, flag) || !make_channels(step) || !handoff(step, true))
		snprintf(step->fault, sizeof step->fault, "cannot start the policy: %s", strerror(errno));
	if (step->has_shards)
		counts_open(step->node_fd);
	if (!step->fault[0])
		count_launch(step->is_warm ? STARTED_WARM : STARTED_EMBEDDED);
}

static bool has_state(const struct step *step)
{
	return step->has_policy && step->has_shards && !step->fault[0] && step->node_fd >= 0;
}

static const char *job_file(const struct step *step, const char *name, const char *suffix)
{
	static char path[64];

	snprintf(path, sizeof path, "jobs/%u/%s%s", step->job_id, name, suffix);
	return path;
}

/* The driver layer gives the ledger its size when a process first uses a GPU. Other jobs have only readings. */
static bool has_used_gpu(const struct step *step)
{
	struct stat status;

	return (fstatat(step->node_fd, job_file(step, "ledger", ""), &status, AT_SYMLINK_NOFOLLOW) == 0 && status.st_size) ||
	       faccessat(step->node_fd, job_file(step, "readings", ""), F_OK, 0) == 0;
}

/* Starts shardguard/launch/ending.py. */
static void start_ending(struct step *step, bool may_have_receipt)
{
	char lost[32];

	step->has_ended = true;
	step->lifeline_fd = -1;
	close_fd(&step->policy_fd);
	step->shared->last_words[0] = '\0';
	unlinkat(step->node_fd, job_file(step, step->name, ".option"), 0); /* also if the ending fails */
	FACT("status=%d", step->status || step->exited == step->tasks ? step->status : -1);
	FACT("faulted=%d", step->shared->fault_reported != 0);
	snprintf(lost, sizeof lost, "recent/%u.lost", step->job_id);
	if (step->shared->fault_reported) /* Python may not run at all, and earlier steps may have left an account */
		mknodat(step->node_fd, lost, S_IFREG | 0600, 0);
	FACT("terminal=%.*s", (int)sizeof step->shared->terminal, step->shared->terminal);
	/* Without a terminal, this is the first task's standard error. srun waits until nobody has it open. */
	if (may_have_receipt)
		send_fds(step->mailbox[POST], "e", 1, (int[]){ STDERR_FILENO }, 1);
	handoff(step, step->is_warm);
}

/* Gives whether the ending finished. If not, it is killed, and the agent removes what is left. */
static bool await_ending(struct step *step)
{
	long long deadline = now_ms() + ENDING_PATIENCE_MS;
	char message[2048], *account; /* a counter's slot comes first */
	bool ended;

	while ((ended = step->policy_fd >= 0 && await_input(step->policy_fd, deadline)) &&
	       recv(step->policy_fd, memset(message, 0, sizeof message), sizeof message - 1, 0) > 0) {
		count_launch(strtoul(message, &account, 10));
		slurm_info("shardguard:%s", account);
	}
	close_fd(&step->policy_fd);
	close_fd(&step->lifeline_fd);
	while (recv(step->mailbox[TAKE], &(char){ 0 }, 1, 0) > 0)
		; /* which closes the descriptors that still wait there */
	return ended && !step->shared->last_words[0];
}

/*
 * srun waits for this hook. So the ending of a step that has nothing to tell runs beside Slurm's own, unless Slurm
 * would kill it. Under SlurmdParameters=contain_spank, the hook has a process of its own, whose descriptors end with it.
 */
void stepd_task_exit(struct step *step, spank_t spank)
{
	int task = -1, status = -1;

	if (!has_state(step) || step->has_ended)
		return;
	spank_get_item(spank, S_TASK_ID, &task);
	if (step->exited && task == step->latest)
		return; /* plugstack.conf lists the plugin twice */
	step->latest = task;
	spank_get_item(spank, S_TASK_EXIT_STATUS, &status);
	step->status = step->status ? step->status : status;
	if (++step->exited < step->tasks)
		return;

	bool may_have_receipt = has_used_gpu(step);
	int first_lifeline = step->lifeline_fd; /* that process keeps a terminal open for the receipt */

	start_ending(step, may_have_receipt);
	bool must_wait = may_have_receipt || step->status || step->is_tracked || getpid() != step->stepd;
	if (must_wait && !await_ending(step) && may_have_receipt)
		slurm_info("shardguard: job=%u step=%s has no receipt: the policy failed or took more than %d ms",
			   step->job_id, step->name, ENDING_PATIENCE_MS);
	shutdown(first_lifeline, SHUT_RDWR); /* under contain_spank, closing would leave slurmstepd's copy */
	if (step->is_tracked) /* for the policy's processes to leave the cgroup, or Slurm would sleep a second */
		usleep(1000);
}

/* Slurm skips stepd_task_exit for a step that never ran, and after a required plugin's task_exit has failed. */
void stepd_exit(struct step *step)
{
	if (!has_state(step))
		return;
	if (!step->has_ended)
		start_ending(step, has_used_gpu(step));
	await_ending(step);
}
