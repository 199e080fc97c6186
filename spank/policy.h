/* What a policy process is given, whether slurmstepd or the agent has forked it. None of this needs Slurm. */
#ifndef SHARDGUARD_POLICY_H
#define SHARDGUARD_POLICY_H

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

/* A policy process's descriptors. */
enum channel {
	TASKS,	  /* each task sends a socket of its own over this one */
	LIFELINE, /* it ends with the step */
	PAGE,	  /* struct shared */
	MAILBOX,  /* descriptors wait in it, open, from the step's start to its end */
	NODE_DIR, /* STATE_DIR/NODE, or -1 */
	CHANNELS
};

/* What policy.so exports. Each calls shardguard/launch/process.py, and returns NULL or why it failed. */
struct policy {
	/* Runs the policy on an invented step. With `has_slurm` it also loads the bindings to Slurm. */
	const char *(*rehearse)(const char *library_dir, bool has_slurm);
	/* `facts` are key=value strings, each ending in a NUL. */
	const char *(*serve)(const char *library_dir, const char *facts, size_t length, const int *channels);
};

/* The number changes with PROTOCOL's, so that a plugin never calls into a policy.so of another shape. */
#define POLICY_SYMBOL shardguard_policy_2
#define POLICY_SYMBOL_NAME "shardguard_policy_2"

/* Mapped by the step's slurmstepd, its policy process and its tasks. Root trusts nothing in it. */
struct shared {
	int fault_reported;
	int timed_out;
	char last_words[1024]; /* why the policy process has gone */
	char terminal[64];     /* the first task's, under srun --pty */
};

/* system.c */
const char *library_dir(void);
long long now_ms(void);
const char *own_cgroups(void);
pid_t fork_detached(void);
void leave_slurm(const int *keep, int count);
void close_fd(int *fd);
bool await_input(int fd, long long deadline_ms);
bool peer_is_us(int fd);
ssize_t send_fds(int fd, const void *data, size_t length, const int *fds, int count);

/*
 * slurmstepd's request to the agent is one message: PROTOCOL, the installation's identity, a NUL, and the
 * step's facts. The agent answers ACCEPTED, or REFUSED and its own identity.
 */
#define PROTOCOL "shardguard 2 " /* change the number with the facts, `struct shared` or `enum channel` */
#define LONGEST_REQUEST 65536
#define LONGEST_IDENTITY (PATH_MAX + 64)
#define ACCEPTED 'y'
#define REFUSED 'n'

/* policy.c */
bool policy_identity(char *identity, const char *library);
const struct policy *policy_load(const char *library);
_Noreturn void policy_run(const char *library, const char *facts, size_t length, const int *channels,
			  struct shared *page, pid_t parent);

#endif
