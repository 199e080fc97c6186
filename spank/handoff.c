/* slurmstepd: get the step a policy process. The agent's is ready; otherwise a fork embeds the interpreter. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "plugin.h"

#define AGENT_SOCKET "agent"
#define AGENT_PATIENCE_MS 50
/*
 * How long a tracked fork waits for a task. If the step fails before it has any, Slurm 25.05 and later call no
 * hook and do not kill the fork. They wait for it, and drain the node after UnkillableStepTimeout.
 */
#define TASK_PATIENCE ((struct timeval){ .tv_sec = 6 })

/* Gives its length, or 0 where there can be none. */
static size_t write_request(char *request, const struct step *step)
{
	/* Only at the step's start, so that a prefix on a dead file server cannot hold up its end. */
	if (!step->has_ended && !policy_identity(stpcpy(request, PROTOCOL), library_dir()))
		return 0;

	size_t head = strlen(request) + 1;
	if (step->facts_length > LONGEST_REQUEST - head)
		return 0;
	memcpy(request + head, step->facts, step->facts_length);
	return head + step->facts_length;
}

/* Gives the socket to a policy process that has taken the step, or -1. */
static int ask_agent(const struct step *step, const int *channels)
{
	static char request[LONGEST_REQUEST];
	char answer = REFUSED;
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	size_t length;

	/* Through the folder that node_dir.c has checked. Its own path may not fit an address. */
	snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/" AGENT_SOCKET, step->node_fd);
	if (connect(fd, (struct sockaddr *)&address, sizeof address) == 0 && peer_is_us(fd) &&
	    (length = write_request(request, step)) && send_fds(fd, request, length, channels + 1, CHANNELS - 1) > 0) {
		/* The node may only be busy. A touched socket makes the agent test its warm policy. */
		if (!await_input(fd, now_ms() + AGENT_PATIENCE_MS))
			utimensat(step->node_fd, AGENT_SOCKET, NULL, AT_SYMLINK_NOFOLLOW);
		else if (recv(fd, &answer, 1, 0) == 1 && answer == ACCEPTED)
			return fd;
	}
	close_fd(&fd);
	return -1;
}

static int fork_policy(const struct step *step, int *channels)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
		return -1;
	channels[TASKS] = ends[1];
	if (step->is_tracked)
		setsockopt(ends[1], SOL_SOCKET, SO_RCVTIMEO, &TASK_PATIENCE, sizeof TASK_PATIENCE);

	pid_t policy = fork_detached();
	if (policy == 0) {
		leave_slurm(channels, CHANNELS);
		policy_run(NULL, step->facts, step->facts_length, channels, step->shared, 0);
	}
	close(ends[1]);
	if (policy < 0)
		close_fd(&ends[0]);
	return ends[0];
}

bool handoff(struct step *step, bool may_be_warm)
{
	int lifeline[2];

	if (fflush(step->fact_writer) != 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, lifeline) != 0)
		return false;

	int channels[CHANNELS] = {
		[LIFELINE] = lifeline[0], [PAGE] = step->page_fd, [NODE_DIR] = step->node_fd,
		[MAILBOX] = step->mailbox[step->has_ended ? TAKE : POST],
	};
	step->policy_fd = may_be_warm ? ask_agent(step, channels) : -1;
	step->is_warm = step->policy_fd >= 0;
	step->is_tracked = !step->is_warm && strstr(own_cgroups(), "/slurm\n");
	if (!step->is_warm)
		step->policy_fd = fork_policy(step, channels);
	step->lifeline_fd = lifeline[1];
	close(lifeline[0]);
	return step->policy_fd >= 0;
}
