/* slurmstepd: get the step a policy process. The agent's is ready; otherwise a fork embeds the interpreter. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "plugin.h"

#define AGENT_SOCKET "agent"
#define AGENT_PATIENCE_MS 50

/* Gives the socket to a policy process that has taken the step, or -1. */
static int ask_agent(const struct step *step, const int *channels)
{
	static char request[LONGEST_REQUEST];
	char identity[LONGEST_IDENTITY], answer = REFUSED;
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int node = step->state.node_fd;
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	size_t length;

	/* Through the folder that state.c has checked. Its own path may not fit an address. */
	snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/" AGENT_SOCKET, node);
	if (connect(fd, (struct sockaddr *)&address, sizeof address) == 0 && peer_is_us(fd) &&
	    handoff_identity(identity, library_dir()) && (length = handoff_encode(request, identity, &step->launch)) &&
	    send_fds(fd, request, length, channels + 1, CHANNELS - 1) > 0) {
		/* Without its socket, the agent delays no other step, and starts a new warm policy. */
		if (!await_input(fd, now_ms() + AGENT_PATIENCE_MS))
			unlinkat(node, AGENT_SOCKET, 0);
		else if (recv(fd, &answer, 1, 0) == 1 && answer == ACCEPTED)
			return fd;
	}
	if (fd >= 0)
		close(fd);
	return -1;
}

static int fork_policy(const struct step *step, int *channels)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
		return -1;
	channels[TASKS] = ends[1];

	pid_t policy = fork_detached();
	if (policy == 0) {
		leave_slurm(channels, CHANNELS);
		server_run(&step->launch, channels, step->shared, library_dir());
	}
	close(ends[1]);
	if (policy < 0)
		close(ends[0]);
	return policy < 0 ? -1 : ends[0];
}

bool policy_start(struct step *step, bool warm)
{
	int lifeline[2];

	if (pipe2(lifeline, O_CLOEXEC) != 0)
		return false;

	int channels[CHANNELS] = { [LIFELINE] = lifeline[0], [PAGE] = step->page_fd, [QUERY] = step->query_fd };
	step->policy_fd = warm ? ask_agent(step, channels) : fork_policy(step, channels);
	step->is_warm = warm && step->policy_fd >= 0;

	int error = errno;
	close(lifeline[0]);
	if (step->policy_fd >= 0)
		step->lifeline_fd = lifeline[1];
	else
		close(lifeline[1]);
	errno = error;
	return step->policy_fd >= 0;
}
