/* What policy.so exports. It is the only file linked to libpython, and only the policy process loads it. */
#ifndef SHARDGUARD_EMBED_H
#define SHARDGUARD_EMBED_H

/* Each function returns NULL, or the reason why it failed. */
struct policy {
	/* `facts` are key=value words about the step; `settings` are the plugstack line's words. */
	const char *(*start)(const char *library_dir, int fact_count, char **facts, int setting_count,
			     char **settings);
	/* Reads one task's environment from `fd`, and writes back the changes. */
	const char *(*answer)(int fd);
};

/* The work that needs no step. */
struct warming {
	/* Starts the interpreter and runs the modules, unless that is done. */
	const char *(*prepare)(const char *library_dir);
	/* The same, then runs the policy on an invented step. */
	const char *(*rehearse)(const char *library_dir);
};

/* A number changes with its struct, so that a plugin never calls into a policy.so of another shape. */
#define POLICY_SYMBOL shardguard_policy_1
#define POLICY_SYMBOL_NAME "shardguard_policy_1"
#define WARMING_SYMBOL shardguard_warming_1
#define WARMING_SYMBOL_NAME "shardguard_warming_1"

#endif
