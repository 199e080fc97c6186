/* slurmd: start the process that keeps the node's inventory. No job has any part in this. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "plugin.h"

#define KEEPER "import sys; sys.path.insert(0, sys.argv[1]); from shardguard.node import keeper; keeper.main()"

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

void node_start_inventory(const struct config *config)
{
	char host[256] = "", slurmd[PATH_MAX] = "", arguments[8192] = "", packages[PATH_MAX + 8];
	int life[2];

	/* This process keeps the writing end, so the keeper reads the end of the file when slurmd has gone. */
	if (readlink("/proc/self/exe", slurmd, sizeof slurmd - 1) < 0 || pipe2(life, O_CLOEXEC) != 0) {
		slurm_error("shardguard: cannot start the inventory: %s", strerror(errno));
		return;
	}
	snprintf(packages, sizeof packages, "%s/python", library_dir());
	const char *command[] = {
		PYTHON, "-I", "-B", "-c", KEEPER, packages, config->state_dir, configured_name(host, sizeof host),
		slurmd, own_arguments(arguments, sizeof arguments), NULL
	};
	pid_t keeper = access(PYTHON, X_OK) == 0 ? fork_detached() : -1;

	if (keeper == 0) {
		leave_slurm(life[0], -1);
		if (dup2(life[0], STDIN_FILENO) == STDIN_FILENO && fcntl(STDIN_FILENO, F_SETFD, 0) == 0)
			execv(PYTHON, (char **)command);
		_exit(1);
	}
	if (keeper < 0) {
		slurm_error("shardguard: cannot start the inventory with " PYTHON ": %s", strerror(errno));
		close(life[1]);
	}
	close(life[0]);
}
