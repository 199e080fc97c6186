/*
 * Root's one request to the controller for each job and node. A job's user would be rate limited.
 * shardguard/node/records.py describes the record.
 *
 * The request can block for many seconds, so it runs in a process of its own. slurmstepd never waits for it.
 */
#include <endian.h>
#include <fcntl.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "bindings.h"
#include "plugin.h"

#define HEAD "shardguard-job 1\nid=%u\nuid=%u\nrestarts=%u\n"
#define TAIL "\nend\n"
#define LONGEST_NAME 1024

/* Root works on this copy alone, since processes of the job's user can write to the shared page. */
static char record[LONGEST_RECORD + 1];

static void share_record(const struct step *step)
{
	strcpy(step->shared->record, record);
	__atomic_store_n(&step->shared->has_record, 1, __ATOMIC_RELEASE);
}

/* Whether the file is a whole record of this job. */
static bool read_record(const struct step *step, int folder, const char *name, uint32_t *restarts)
{
	int fd = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	ssize_t length = fd < 0 ? 0 : read(fd, record, LONGEST_RECORD);
	uint32_t id, uid;

	if (fd >= 0)
		close(fd);
	if (length < (ssize_t)strlen(TAIL))
		return false;
	record[length] = '\0';
	return sscanf(record, HEAD, &id, &uid, restarts) == 3 && id == step->job_id && uid == step->uid &&
	       strcmp(record + length - strlen(TAIL), TAIL) == 0;
}

static bool is_stored(const struct step *step)
{
	uint32_t restarts;
	return read_record(step, step->state.dir_fd, RECORD_FILE, &restarts);
}

/*
 * Takes back the record that the job's previous step left. A requeued job keeps its id, but may hold other
 * GPUs. SPANK's own restart count is always 0, so this compares the one that steps inherit from the script.
 */
static bool is_left_over(const struct step *step, spank_t spank)
{
	const struct job_state *state = &step->state;
	char count[16] = "0";
	uint32_t restarts;

	spank_getenv(spank, "SLURM_RESTART_COUNT", count, sizeof count);
	return strcmp(step->name, "0") != 0 && read_record(step, state->recent_fd, state->name, &restarts) &&
	       restarts == strtoul(count, NULL, 10) &&
	       renameat(state->recent_fd, state->name, state->dir_fd, RECORD_FILE) == 0;
}

static void put_text(FILE *out, const char *key, const char *text, size_t longest)
{
	fprintf(out, "%s=", key);
	for (size_t i = 0; text && text[i] && i < longest; i++)
		fprintf(out, text[i] == '%' || text[i] == '\n' ? "%%%02X" : "%c", text[i]);
	fputc('\n', out);
}

static bool describe(const job_info_t *job, uint32_t position)
{
	FILE *out = fmemopen(record, LONGEST_RECORD, "w");
	const char *detail = position < job->gres_detail_cnt ? job->gres_detail_str[position] : NULL;
	const struct passwd *user = getpwuid(job->user_id);
	bool is_uniform = detail != NULL;

	if (!out)
		return false;
	for (uint32_t i = 0; is_uniform && i < job->gres_detail_cnt; i++)
		is_uniform = job->gres_detail_str[i] && strcmp(job->gres_detail_str[i], detail) == 0;
	fprintf(out, HEAD "sluid=%llu\nresized=%d\nuniform=%d\n", id_of(job), job->user_id, job->restart_cnt,
		(unsigned long long)sluid_of(job), was_resized(job), is_uniform);
	/* Only the first component of a heterogeneous job runs the script. */
	fprintf(out, "nodes=%u\nscript=%d\ncomponent=%d\n", job->num_nodes, job->batch_flag && !job->het_job_offset,
		job->het_job_id ? (int)job->het_job_offset : -1);
	put_text(out, "user", user ? user->pw_name : NULL, LONGEST_NAME);
	put_text(out, "account", job->account, LONGEST_NAME);
	put_text(out, "qos", job->qos, LONGEST_NAME);
	put_text(out, "partition", job->partition, LONGEST_NAME);
	put_text(out, "name", job->name, LONGEST_NAME);
	put_text(out, "detail", detail, LONGEST_RECORD);
	fputs("end\n", out);

	bool fits = fflush(out) == 0 && ftell(out) < LONGEST_RECORD - 1;
	return fclose(out) == 0 && fits;
}

static bool ask(const struct step *step)
{
	job_info_msg_t *answer;

	if (load_job(&answer, step->job_id) != 0)
		return false;
	/* An array's or a heterogeneous job's first id brings the other parts' records along. */
	for (const job_info_t *job = answer->job_array; job < answer->job_array + answer->record_count; job++) {
		int position = id_of(job) == step->job_id ? node_position(job, step->node) : -1;
		if (position >= 0)
			return describe(job, position);
	}
	return false;
}

/*
 * Newer releases do not tell slurmstepd of PrivateData, so the agent says when jobs are public. Otherwise an
 * ACL admits the job's user, who could rewrite a file that was given away.
 */
static void admit_readers(const struct step *step, int fd)
{
	enum { OWNER = 1, USER = 2, GROUP = 4, MASK = 16, OTHERS = 32 };
#define ENTRY(who, rights, id) { htole16(who), htole16(rights), htole32(id) }
	const struct {
		uint32_t version;
		struct {
			uint16_t who, rights;
			uint32_t id;
		} entries[5];
	} acl = { htole32(2),
		  { ENTRY(OWNER, R_OK | W_OK, 0), ENTRY(USER, R_OK, step->uid), ENTRY(GROUP, 0, 0),
		    ENTRY(MASK, R_OK, 0), ENTRY(OTHERS, 0, 0) } };

	if (faccessat(step->state.node_fd, "public", F_OK, 0) == 0)
		fchmod(fd, 0644);
	else
		fsetxattr(fd, "system.posix_acl_access", &acl, sizeof acl, 0);
}

static void store(const struct step *step)
{
	int folder = step->state.dir_fd;
	int fd = openat(folder, "record.new", O_CREAT | O_TRUNC | O_WRONLY | O_NOFOLLOW | O_CLOEXEC, 0600);

	if (fd < 0)
		return;
	admit_readers(step, fd);
	if (write(fd, record, strlen(record)) == (ssize_t)strlen(record))
		renameat(folder, "record.new", folder, RECORD_FILE);
}

static _Noreturn void run_query(const struct step *step, int step_end)
{
	int folder = step->state.dir_fd;

	leave_slurm((int[]){ step_end, folder, step->state.node_fd }, 3);
	end_with(step_end);
	prctl(PR_SET_NAME, "shardguard-ask");
	set_alarm(step->config.timeout_ms);

	/* Of the steps that start together, the first asks and the others find its answer. */
	int turn = openat(folder, "query", O_CREAT | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (turn >= 0)
		flock(turn, LOCK_EX);
	if (!is_stored(step)) {
		if (!ask(step))
			_exit(1);
		store(step);
	}
	share_record(step);
	shutdown(step_end, SHUT_WR); /* exiting would tell the policy too, but later */
	_exit(0);
}

int query_start(const struct step *step, spank_t spank)
{
	int ends[2];

	/* A batch script begins a run of its job, so whatever is there is from before a requeue. */
	if (strcmp(step->name, "batch") == 0) {
		unlinkat(step->state.dir_fd, RECORD_FILE, 0);
	} else if (is_stored(step) || is_left_over(step, spank)) {
		share_record(step);
		return -1;
	}
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
		return -1;
	if (fork_detached() == 0)
		run_query(step, ends[1]);
	close(ends[1]);
	return ends[0];
}
