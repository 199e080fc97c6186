/*
 * A task, as its user, just before it is executed: send the environment to the policy process, and make
 * the changes that come back. shardguard/launch/wire.py describes the lines.
 */
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "plugin.h"

#define DECISION_VARIABLE "SLURM_SHARDGUARD_DECISION"

struct exchange {
	int fd;
	long long deadline_ms;
	char *request, *reply; /* lines, each ending in a NUL */
	size_t length, space;
};

/* After a call that failed: whether to repeat it, now that `fd` is ready. No wait passes the deadline. */
static bool try_again(const struct exchange *exchange, int fd, short events)
{
	long long left = exchange->deadline_ms - now_ms();

	if (errno != EAGAIN && errno != EINTR)
		return false;
	if (left <= 0) {
		errno = ETIMEDOUT;
		return false;
	}
	poll(&(struct pollfd){ .fd = fd, .events = events }, 1, (int)left);
	return true;
}

/* A terminal goes along: Slurm stops reading one as soon as nobody has it open, and the receipt comes later. */
static bool connect_to_policy(struct exchange *exchange, const struct step *step)
{
	char *terminal = step->shared->terminal;
	int ends[2], pid = getpid();
	ssize_t sent;

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
		return false;
	exchange->fd = ends[0];

	int count = isatty(STDERR_FILENO) && ttyname_r(STDERR_FILENO, terminal, sizeof step->shared->terminal) == 0 ? 2 : 1;
	while ((sent = send_fds(step->policy_fd, &pid, sizeof pid, (int[]){ ends[1], STDERR_FILENO }, count)) < 0 &&
	       try_again(exchange, step->policy_fd, POLLOUT))
		;
	close(ends[1]);
	return sent > 0;
}

static bool send_all(const struct exchange *exchange, const char *data, size_t length)
{
	while (length) {
		ssize_t sent = send(exchange->fd, data, length, MSG_NOSIGNAL | MSG_DONTWAIT);
		if (sent < 0 && !try_again(exchange, exchange->fd, POLLOUT))
			return false;
		if (sent > 0)
			data += sent, length -= sent;
	}
	return true;
}

static bool send_request(struct exchange *exchange, spank_t spank)
{
	char **env = NULL;
	size_t length = 0;
	int task = 0;
	FILE *lines = open_memstream(&exchange->request, &length);

	if (!lines)
		return false;
	spank_get_item(spank, S_TASK_ID, &task);
	spank_get_item(spank, S_JOB_ENV, &env);
	fprintf(lines, "%d%c", task, '\0');
	for (; env && *env; env++)
		if (**env)
			fwrite(*env, 1, strlen(*env) + 1, lines);
	fputc('\0', lines);

	bool complete = !ferror(lines);
	return fclose(lines) == 0 && complete && send_all(exchange, exchange->request, length);
}

/* Reads lines up to the empty one that ends a message. */
static bool receive(struct exchange *exchange)
{
	exchange->length = 0;
	while (exchange->length < 2 || memcmp(exchange->reply + exchange->length - 2, "\0", 2) != 0) {
		if (exchange->length == exchange->space) {
			char *larger = realloc(exchange->reply, exchange->space = 2 * exchange->space + 4096);
			if (!larger)
				return false;
			exchange->reply = larger;
		}
		ssize_t received = recv(exchange->fd, exchange->reply + exchange->length,
					exchange->space - exchange->length, MSG_DONTWAIT);
		if (received == 0)
			errno = EPIPE;
		if (received <= 0 && !try_again(exchange, exchange->fd, POLLIN))
			return false;
		if (received > 0)
			exchange->length += received;
	}
	return true;
}

static bool ask(struct exchange *exchange, const struct step *step, spank_t spank)
{
	if (!connect_to_policy(exchange, step) || !send_request(exchange, spank))
		return false;
	while (receive(exchange)) {
		/* The policy process is in another cgroup, and hidepid= can keep it from reading this one's. */
		if (exchange->reply[0] == 'G') {
			const char *cgroups = own_cgroups();
			if (!send_all(exchange, cgroups, strlen(cgroups) + 1))
				return false;
			continue;
		}
		if (exchange->reply[0] != '?')
			return true;
		/* Only the task is inside its own device cgroup. access() asks that without waking a GPU. */
		if (!send_all(exchange, access(exchange->reply + 1, R_OK) == 0 ? "y" : "n", 1))
			return false;
	}
	return false;
}

static bool has_ended(int error)
{
	return error == EPIPE || error == ECONNRESET || error == ECONNREFUSED || error == ENOTCONN;
}

/*
 * A task embeds its own policy if the step's has gone. The agent's child can be killed with slurmd's cgroup, or
 * crash once a library that it has mapped is replaced over NFS. slurmstepd's fork may have stopped waiting.
 */
static bool ask_any_policy(struct exchange *exchange, struct step *step, spank_t spank)
{
	if (ask(exchange, step, spank))
		return true;
	if (!has_ended(errno))
		return false;
	close_fd(&exchange->fd);
	FACT("task_started_ms=%lld", exchange->deadline_ms - step->config.timeout_ms);
	return handoff(step, false) && ask(exchange, step, spank);
}

/* Slurm runs the TaskProlog after this hook, and that may replace LD_PRELOAD. The library puts itself back. */
static void hand_over(spank_t spank, const char *path)
{
	void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	void (*adopt)(char **) = library ? dlsym(library, "shardguard_adopt") : NULL;
	char **env;

	if (adopt && spank_get_item(spank, S_JOB_ENV, &env) == ESPANK_SUCCESS)
		adopt(env);
}

/* Gives each variable that the lines before `end` have changed the value that the request has for it. */
static void undo(spank_t spank, const struct exchange *exchange, const char *end)
{
	for (const char *line = exchange->reply; line < end; line += strlen(line) + 1) {
		size_t length = strcspn(line + 1, "=");
		char *name = *line == '+' || *line == '-' ? strndup(line + 1, length) : NULL;

		if (!name)
			continue;
		spank_unsetenv(spank, name);
		for (const char *old = exchange->request; *old; old += strlen(old) + 1)
			if (strncmp(old, name, length) == 0 && old[length] == '=')
				spank_setenv(spank, name, old + length + 1, 0);
		free(name);
	}
}

/* Gives NULL, or the name of a variable that Slurm did not set. The variables come before all other lines. */
static const char *obey(spank_t spank, const struct exchange *exchange)
{
	for (char *line = exchange->reply; *line; line += strlen(line) + 1) {
		char *text = line + 1, *equals = strchr(text, '=');

		if (*line == '+' && equals) {
			*equals = '\0';
			if (spank_setenv(spank, text, equals + 1, 1) != ESPANK_SUCCESS) {
				undo(spank, exchange, line);
				return text;
			}
			*equals = '=';
		} else if (*line == '-') {
			spank_unsetenv(spank, text);
		} else if (*line == 'L') {
			hand_over(spank, text);
		} else if (*line == 'U') {
			dprintf(STDERR_FILENO, "shardguard: %s\n", text);
		} else if (*line == 'A') {
			slurm_info("shardguard: %s", text);
		} else if (*line == 'C') {
			count_launch(atoi(text));
		}
	}
	return NULL;
}

/* One line for the whole step, to the user and to slurmd's log. */
static __attribute__((format(printf, 2, 3))) void fault(const struct step *step, const char *cause, ...)
{
	bool fail = step->config.fail_on_error && step->has_shards;
	const char *outcome = fail ? "the task fails (on_error=fail)" : "the task runs without a new cap";
	char line[sizeof step->shared->last_words];
	va_list values;

	va_start(values, cause);
	vsnprintf(line, sizeof line, cause, values);
	va_end(values);
	for (char *c = line; *c; c++)
		if ((unsigned char)*c < ' ' || *c == 0x7f)
			*c = '?';
	if (!step->shared || !__atomic_exchange_n(&step->shared->fault_reported, 1, __ATOMIC_SEQ_CST)) {
		slurm_spank_log("shardguard: job=%u step=%s error: %s; %s", step->job_id, step->name, line, outcome);
		count_launch(fail ? FAILED_AFTER_FAULT : UNCAPPED_AFTER_FAULT);
	}
	if (fail)
		_exit(1); /* returning an error would not fail the task of an optional plugin */
}

static void explain_silence(const struct step *step, int error)
{
	if (step->shared->last_words[0])
		fault(step, "%.*s", (int)sizeof step->shared->last_words - 1, step->shared->last_words);
	else if (error == ETIMEDOUT || step->shared->timed_out)
		fault(step, "the policy did not finish within timeout=%g s", step->config.timeout_ms / 1000.0);
	else if (has_ended(error))
		fault(step, "the policy was killed");
	else
		fault(step, "cannot reach the policy: %s", strerror(error));
}

static const int ENDING_SIGNALS[] = { SIGHUP, SIGINT, SIGQUIT, SIGTERM };
#define ENDING_COUNT (sizeof ENDING_SIGNALS / sizeof *ENDING_SIGNALS)

struct inherited {
	char name[16];
	struct sigaction actions[ENDING_COUNT];
};

/*
 * Until it is executed a task has slurmstepd's name, which proctrack/linuxproc spares, and on newer releases
 * its handlers, which swallow signals. With either, a task cancelled while it waits would go on to run.
 */
static void become_cancellable(struct inherited *inherited)
{
	for (size_t i = 0; i < ENDING_COUNT; i++)
		sigaction(ENDING_SIGNALS[i], &(struct sigaction){ .sa_handler = SIG_DFL }, &inherited->actions[i]);
	prctl(PR_GET_NAME, inherited->name);
	prctl(PR_SET_NAME, "shardguard-wait");
}

static void restore(const struct inherited *inherited)
{
	prctl(PR_SET_NAME, inherited->name);
	for (size_t i = 0; i < ENDING_COUNT; i++)
		sigaction(ENDING_SIGNALS[i], &inherited->actions[i], NULL);
}

void task_apply_policy(struct step *step, spank_t spank)
{
	spank_unsetenv(spank, INHERITED_VARIABLE);
	spank_unsetenv(spank, INNER_VARIABLE);
	if (!step->has_policy) {
		spank_unsetenv(spank, DECISION_VARIABLE);
		return;
	}
	if (step->fault[0]) {
		fault(step, "%s", step->fault);
		return;
	}

	struct exchange exchange = { .fd = -1, .deadline_ms = now_ms() + step->config.timeout_ms };
	struct inherited inherited = { 0 };
	const char *refused;

	become_cancellable(&inherited);
	if (!ask_any_policy(&exchange, step, spank))
		explain_silence(step, errno);
	else if (exchange.reply[0] == '!')
		fault(step, "%s", exchange.reply + 1);
	else if ((refused = obey(spank, &exchange)))
		fault(step, "Slurm did not set the variable %s", refused);

	close_fd(&exchange.fd); /* the exec frees its memory */
	restore(&inherited);
}
