/*
 * A job's folder, STATE_DIR/NODE/jobs/ID, which only root writes to:
 *
 *   lock          every slurmstepd of the job holds it shared; whoever gets it alone removes the folder
 *                 A step with a ledger also locks its first byte for reading, until its tasks have exited.
 *   incomplete    a task has failed, or a step has left the ledger, so the peak may be less than the need
 *   STEP.option   the step's --shardguard value, for `shardguard watch`
 *   record        the controller's record of the job; query.c writes it, and takes turns by the file `query`
 *   ledger        the driver layer's; it belongs to the job's user, and root never reads it
 *
 * While a job has no step on the node, its record waits in STATE_DIR/NODE/recent/ID.
 * shardguard/node/state.py removes the folders that a crash has left.
 * A failure here is the policy's to judge: it is a fault for a task that needs the ledger.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "plugin.h"

#define FOLDER (O_RDONLY | O_DIRECTORY | O_CLOEXEC)
#define NEW_FILE (O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC)
#define RECENT_S 600 /* how long a record waits for its job's next step */
#define PRUNE_EVERY_S 60
#define LEDGER_SIZE 135168 /* as in shardguard/ledger.py */

static bool is_ours_alone(int fd)
{
	struct stat status;
	return fstat(fd, &status) == 0 && (status.st_uid == 0 || status.st_uid == geteuid()) &&
	       !(status.st_mode & (S_IWGRP | S_IWOTH));
}

/* Opens a folder, and makes it if need be. It follows a link only where no user could have put one. */
static int enter(int parent, const char *name)
{
	int not_made = mkdirat(parent, name, 0755) == 0 ? 0 : errno;
	int fd = openat(parent, name, FOLDER | (is_ours_alone(parent) ? 0 : O_NOFOLLOW));

	if (!not_made && fd >= 0 && is_ours_alone(fd))
		fchmod(fd, 0755); /* whatever the umask */
	if (fd < 0 && not_made && not_made != EEXIST)
		errno = not_made; /* such as ENOSPC, which says more than ENOENT */
	return fd;
}

static int if_ours_alone(int fd)
{
	if (fd < 0 || is_ours_alone(fd))
		return fd;
	close(fd);
	errno = EPERM;
	return -1;
}

void state_open(struct job_state *state, const struct config *config, const char *node)
{
	char path[PATH_MAX], *rest;
	int fd = open("/", FOLDER);

	snprintf(path, sizeof path, "%s/%s", config->state_dir, node);
	for (char *name = strtok_r(path, "/", &rest); name && fd >= 0; name = strtok_r(NULL, "/", &rest)) {
		int parent = fd;
		fd = enter(parent, name);
		close(parent);
	}
	state->node_fd = if_ours_alone(fd);
}

static void close_job(struct job_state *state)
{
	close_fd(&state->lock_fd);
	close_fd(&state->dir_fd);
}

void state_join(struct job_state *state, const struct config *config, uint32_t job_id)
{
	snprintf(state->name, sizeof state->name, "%u", job_id);
	if (state->node_fd >= 0) {
		state->recent_fd = if_ours_alone(enter(state->node_fd, "recent"));
		state->jobs_fd = if_ours_alone(enter(state->node_fd, "jobs"));
	}

	/* The job's previous step may be removing the folder just now. */
	for (int attempt = 0; state->jobs_fd >= 0 && attempt < 100; attempt++) {
		struct stat lock;

		state->dir_fd = enter(state->jobs_fd, state->name);
		if (state->dir_fd >= 0)
			state->lock_fd = openat(state->dir_fd, "lock", O_CREAT | O_RDWR | O_NOFOLLOW | O_CLOEXEC, 0600);
		if (state->lock_fd < 0 && errno != ENOENT)
			break;
		if (state->lock_fd >= 0 && flock(state->lock_fd, LOCK_SH | LOCK_NB) == 0 &&
		    fstat(state->lock_fd, &lock) == 0 && lock.st_nlink > 0)
			return;
		close_job(state);
		usleep(1000);
	}
	state->error = errno ? errno : EAGAIN;
	slurm_info("shardguard: cannot keep the state of job %u in %s: %s", job_id, config->state_dir,
		   strerror(state->error));
	close_job(state);
}

void state_record_option(struct job_state *state, const char *step, const char *option)
{
	if (state->dir_fd < 0)
		return;
	snprintf(state->record, sizeof state->record, "%s.option", step);
	unlinkat(state->dir_fd, state->record, 0); /* from before a requeue */

	int fd = openat(state->dir_fd, state->record, NEW_FILE, 0644);
	if (fd < 0 || fchmod(fd, 0644) != 0 || dprintf(fd, "%s\n", option) < 0)
		slurm_info("shardguard: cannot record the option of job %s: %s", state->name, strerror(errno));
	if (fd >= 0)
		close(fd);
}

/* Gives 0 or an errno. The size stays 0, which state_ledger_is_used relies on. */
static int reserve_ledger(int folder)
{
	struct stat status;
	struct statvfs disk;

	if (fstatat(folder, "ledger", &status, AT_SYMLINK_NOFOLLOW) == 0 && status.st_blocks >= LEDGER_SIZE / 512)
		return 0;

	int fd = openat(folder, "ledger", O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC), error;

	if (fd < 0)
		return errno;
	do
		error = fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, LEDGER_SIZE) == 0 ? 0 : errno;
	while (error == EINTR);
	if (error == EOPNOTSUPP || error == ENOSYS) /* nothing can be reserved, so it is enough that there is room now */
		error = fstatvfs(fd, &disk) == 0 && disk.f_blocks && disk.f_bavail * disk.f_frsize < LEDGER_SIZE ? ENOSPC : 0;
	close(fd);
	return error;
}

/* A ledger without its blocks keeps its path: the driver layer joins it once there is room. */
void state_make_ledger(struct job_state *state, const struct config *config, const char *node, uid_t uid)
{
	if (state->dir_fd < 0)
		return;

	/* Another step may have made it and not yet given it away, so each step does both. */
	int fd = openat(state->dir_fd, "ledger", NEW_FILE, 0600);

	if ((fd < 0 && errno != EEXIST) || fchownat(state->dir_fd, "ledger", uid, -1, AT_SYMLINK_NOFOLLOW) != 0) {
		state->error = errno;
	} else {
		snprintf(state->ledger, sizeof state->ledger, "%s/%s/jobs/%s/ledger", config->state_dir, node,
			 state->name);
		state->error = reserve_ledger(state->dir_fd);
	}
	close_fd(&fd);
	if (state->error)
		state_mark_incomplete(state);
}

/* The driver layer gives the file its size when a process first uses a GPU. */
bool state_ledger_is_used(const struct job_state *state)
{
	struct stat status;
	return fstatat(state->dir_fd, "ledger", &status, AT_SYMLINK_NOFOLLOW) == 0 && status.st_size > 0;
}

void state_mark_incomplete(const struct job_state *state)
{
	mknodat(state->dir_fd, "incomplete", S_IFREG | 0644, 0);
}

bool state_is_incomplete(const struct job_state *state)
{
	return faccessat(state->dir_fd, "incomplete", F_OK, 0) == 0;
}

/* Gives the type of lock that is in the way, for F_OFD_GETLK. */
static int lock_first_byte(const struct job_state *state, int command, short type)
{
	struct flock byte = { .l_type = type, .l_whence = SEEK_SET, .l_len = 1 };
	return fcntl(state->lock_fd, command, &byte) == 0 ? byte.l_type : -1;
}

void state_start_tasks(const struct job_state *state)
{
	lock_first_byte(state, F_OFD_SETLK, F_RDLCK);
}

/* The flock cannot tell: a slurmstepd keeps that for a while after its srun has returned. */
bool state_end_tasks(const struct job_state *state)
{
	lock_first_byte(state, F_OFD_SETLK, F_UNLCK);
	return lock_first_byte(state, F_OFD_GETLK, F_WRLCK) == F_UNLCK;
}

static bool is_older(int folder, const char *name, int seconds)
{
	struct stat status;
	return fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
	       llabs((long long)(time(NULL) - status.st_mtime)) > seconds;
}

/* No hook tells of a job's end without slowing every job, so these records go by age. */
static void prune_recent(int recent)
{
	if (recent < 0 || !is_older(recent, ".pruned", PRUNE_EVERY_S))
		return;

	DIR *folder = fdopendir(openat(recent, ".", FOLDER));

	mknodat(recent, ".pruned", S_IFREG | 0600, 0);
	utimensat(recent, ".pruned", NULL, AT_SYMLINK_NOFOLLOW);
	for (struct dirent *entry; folder && (entry = readdir(folder));)
		if (entry->d_name[0] != '.' && is_older(recent, entry->d_name, RECENT_S))
			unlinkat(recent, entry->d_name, 0);
	if (folder)
		closedir(folder);
}

static void remove_job(const struct job_state *state)
{
	utimensat(state->dir_fd, RECORD_FILE, NULL, AT_SYMLINK_NOFOLLOW);
	renameat(state->dir_fd, RECORD_FILE, state->recent_fd, state->name);

	DIR *folder = fdopendir(openat(state->dir_fd, ".", FOLDER));

	for (struct dirent *entry; folder && (entry = readdir(folder));)
		if (strcmp(entry->d_name, "lock") != 0)
			unlinkat(state->dir_fd, entry->d_name, 0);
	if (folder)
		closedir(folder);
	unlinkat(state->dir_fd, "lock", 0); /* last, since a new step may move in from here on */
	unlinkat(state->jobs_fd, state->name, AT_REMOVEDIR);
}

void state_leave(struct job_state *state)
{
	if (state->dir_fd >= 0) {
		if (state->record[0])
			unlinkat(state->dir_fd, state->record, 0);
		if (flock(state->lock_fd, LOCK_EX | LOCK_NB) == 0)
			remove_job(state);
	}
	close_job(state);
	prune_recent(state->recent_fd);
	close_fd(&state->recent_fd);
	close_fd(&state->jobs_fd);
	close_fd(&state->node_fd);
}
