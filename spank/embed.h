/* What policy.so exports. It is the only file linked to libpython, and only a policy process loads it. */
#ifndef SHARDGUARD_EMBED_H
#define SHARDGUARD_EMBED_H

#include <stdbool.h>
#include <stddef.h>

/* A policy process's descriptors, as in shardguard/launch/facts.py. */
enum channel {
	TASKS,	  /* each task sends a socket of its own over this one */
	LIFELINE, /* it ends with the step */
	PAGE,	  /* struct shared */
	MAILBOX,  /* descriptors wait in it, open, from the step's start to its end */
	NODE_DIR, /* STATE_DIR/NODE, or -1 */
	CHANNELS
};

/* These call shardguard/launch/process.py. Each returns NULL, or the reason why it failed. */
struct policy {
	/* Runs the policy on an invented step. With `has_slurm` it also loads the bindings to Slurm. */
	const char *(*rehearse)(const char *library_dir, bool has_slurm);
	/* `facts` are key=value strings, each ending in a NUL. */
	const char *(*serve)(const char *library_dir, const char *facts, size_t length, const int *channels);
};

/* The number changes with PROTOCOL's, so that a plugin never calls into a policy.so of another shape. */
#define POLICY_SYMBOL shardguard_policy_2
#define POLICY_SYMBOL_NAME "shardguard_policy_2"

#endif
