/*
 * slurmd: start the node's agent, and start it again whenever it ends or stops. No job has any part in this.
 *
 * The agent's input is a socket. It reads the end of the file there when slurmd has gone. It writes its
 * process id, and then a byte at a time: the most seconds that may pass before the next one.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "plugin.h"

#define AGENT "import sys; sys.path.insert(0, sys.argv[1]); from shardguard.node import agent; agent.main()"
#define LONGEST_PAUSE_S 64 /* between two starts of an agent that keeps failing */

static char state_dir[sizeof((struct config *)0)->state_dir], node[256], slurmd[PATH_MAX], arguments[8192];
static int agent_fd = -1;

/*
 * The name under which slurm.conf lists this host. slurmd's -N, which the keeper reads, overrides it.
 * SPANK has no item for it, so this asks the functions that slurmd itself asks, where they exist.
 */
static const char *configured_name(char *host, size_t size)
{
	char *(*by_host)(const char *) = dlsym(RTLD_DEFAULT, "slurm_conf_get_nodename");
	char *(*by_alias)(void) = dlsym(RTLD_DEFAULT, "slurm_conf_get_aliased_nodename");
	const char *name = NULL;

	gethostname(host, size - 1);
	host[strcspn(host, ".")] = '\0';
	if (by_host && by_alias && !(name = by_host(host)) && !(name = by_alias()))
		name = by_host("localhost");
	return name ? name : host;
}

/* slurmd's arguments, one to a line. */
static const char *own_arguments(char *text, size_t size)
{
	int fd = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
	ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);

	for (ssize_t i = 0; i < length; i++)
		text[i] = text[i] ? text[i] : '\n';
	if (fd >= 0)
		close(fd);
	return text;
}

static bool start_agent(void)
{
	char packages[PATH_MAX + 8];
	const char *command[] = { PYTHON, "-I", "-B", "-c", AGENT, packages, state_dir, node, slurmd, arguments, NULL };
	int life[2];

	snprintf(packages, sizeof packages, "%s/python", library_dir());
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, life) != 0)
		return false;

	pid_t agent = fork_detached();
	if (agent == 0) {
		leave_slurm(&life[0], 1);
		if (write(life[0], &(pid_t){ getpid() }, sizeof(pid_t)) > 0 &&
		    dup2(life[0], STDIN_FILENO) == STDIN_FILENO && fcntl(STDIN_FILENO, F_SETFD, 0) == 0)
			execv(PYTHON, (char **)command);
		_exit(1);
	}
	close(life[0]);
	agent_fd = life[1];
	return agent > 0;
}

static bool hear(void *data, size_t size, int seconds)
{
	return await_input(agent_fd, now_ms() + 1000LL * seconds) &&
	       recv(agent_fd, data, size, MSG_DONTWAIT) == (ssize_t)size;
}

/* Returns once the agent has ended or fallen silent, and its process group has been killed. */
static void outlive_agent(void)
{
	unsigned char patience = UCHAR_MAX;
	pid_t agent;

	if (agent_fd >= 0 && hear(&agent, sizeof agent, patience) && agent > 1) {
		while (hear(&patience, 1, patience))
			;
		kill(-agent, SIGKILL);
	}
	close_fd(&agent_fd);
}

static void *tend_agent(void *unused)
{
	for (unsigned pause_s = 1;; start_agent()) {
		long long since = now_ms();

		outlive_agent();
		if (now_ms() - since > 1000 * pause_s)
			pause_s = 1;
		sleep(pause_s);
		pause_s *= pause_s < LONGEST_PAUSE_S ? 2 : 1;
	}
	return unused;
}

/* slurmd's signals are for its own threads. It unloads the plugin before it exits, so that is prevented. */
static void start_thread(void)
{
	sigset_t all, before;
	pthread_t thread;
	Dl_info self;

	if (!dladdr(&agent_fd, &self) || !dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE))
		return;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	if (pthread_create(&thread, NULL, tend_agent, NULL) == 0)
		pthread_detach(thread);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Without -D or --systemd, an older slurmd becomes a daemon after this hook, by a fork that loses the thread. */
static bool will_detach(void)
{
	for (const char *word = arguments; (word = strstr(word, "\n-")); word++)
		if (word[2 + strspn(word + 2, "bcMsvZ")] == 'D' || strstr(word, "\n--systemd") == word)
			return false;
	return SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(24, 5, 0);
}

/* A process does the thread's work. slurmd keeps the pipe's other end. */
static bool start_tender(void)
{
	int life[2];
	pid_t tender = pipe2(life, O_CLOEXEC) == 0 ? fork_detached() : -1;

	if (tender == 0) {
		leave_slurm(&life[0], 1);
		end_with(life[0]);
		prctl(PR_SET_NAME, "shardguard-tend");
		if (!await_input(life[0], 0) && start_agent())
			tend_agent(NULL);
		_exit(0);
	}
	return tender > 0 && close(life[0]) == 0;
}

void node_start_agent(const struct config *config)
{
	char host[256] = "";

	strcpy(state_dir, config->state_dir);
	snprintf(node, sizeof node, "%s", configured_name(host, sizeof host));
	own_arguments(arguments, sizeof arguments);
	if (readlink("/proc/self/exe", slurmd, sizeof slurmd - 1) < 0 || access(PYTHON, X_OK) != 0 ||
	    !(will_detach() ? start_tender() : start_agent()))
		slurm_error("shardguard: cannot start the agent with " PYTHON ": %s", strerror(errno));
	if (!will_detach())
		start_thread();
}
