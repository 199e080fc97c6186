/* What a policy process is given, whether slurmstepd or the agent has forked it. None of this needs Slurm. */
#ifndef SHARDGUARD_LAUNCH_H
#define SHARDGUARD_LAUNCH_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "embed.h"

#define LONGEST_RECORD 32768 /* as in shardguard/node/records.py */

/* Mapped by the step's slurmstepd, its query, its policy process and its tasks. */
struct shared {
	int fault_reported;
	char last_words[1024]; /* why the policy process has gone */
	int has_record;
	char record[LONGEST_RECORD + 1];
};

/* One step on one node. */
struct launch {
	uid_t uid;
	gid_t gid;
	uint32_t tasks;
	int timeout_ms;
	long long started_ms;
	int group_count, fact_count, word_count;
	gid_t *groups;
	char **facts; /* key=value, for shardguard/launch/server.py */
	char **words; /* of the plugstack line */
};

/* A policy process's descriptors. */
enum channel {
	TASKS,	  /* each task sends a socket of its own over this one */
	LIFELINE, /* it ends with the step */
	PAGE,	  /* struct shared */
	QUERY,	  /* it ends when root's query has; -1 without a query */
	CHANNELS
};

/* system.c */
const char *library_dir(void);
long long now_ms(void);
pid_t fork_detached(void);
void leave_slurm(const int *keep, int count);
void close_fd(int *fd);
void end_with(int lifeline);
void set_alarm(int ms);
bool await_input(int fd, long long deadline_ms);
bool peer_is_us(int fd);
ssize_t send_fds(int fd, const void *data, size_t length, const int *fds, int count);
ssize_t receive_fds(int fd, void *data, size_t length, int *fds, int count);

/* handoff.c: slurmstepd's request to the agent, which answers ACCEPTED, or REFUSED and its own identity */
#define LONGEST_REQUEST 65536
#define LONGEST_IDENTITY (PATH_MAX + 64)
#define ACCEPTED 'y'
#define REFUSED 'n'
bool handoff_identity(char *identity, const char *library);
size_t handoff_encode(char *request, const char *identity, const struct launch *launch);
bool handoff_decode(char *request, size_t length, const char *identity, struct launch *launch);

/* server.c: the policy process */
const void *server_load(const char *library, const char *symbol);
_Noreturn void server_run(const struct launch *launch, const int *channels, struct shared *page,
			  const char *library);

#endif
