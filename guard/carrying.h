/* Hands the layers from each process to the next, and keeps them out of the variables that belong to the user.
 *
 * A new program may be started after vfork, in a signal handler or on a small stack. So nothing here calls malloc
 * or takes a lock on the way to one. */
#pragma once

#include "libcuda.h"

#define RECORD_VARIABLE "SHARDGUARD_WROTE"

enum { LONGEST_STRING = 128 << 10 }; /* an argument or a variable, with its NUL */

/* search_paths.c: LD_PRELOAD and PYTHONPATH. shardguard/record.py knows our entries by the same endings. */
struct search_path {
	const char *name, *separators, *ending;
	char after_own; /* stands after our entry where the user's value is set and empty */
	const char *own; /* the entry that this process carries, or NULL */
};
extern struct search_path preload, python_path;
/* Our entry in a value, which may be NULL. Its start is NULL if there is none. */
struct span own_entry(const struct search_path *path, const char *value);
/* Each writes NAME=VALUE, and gives the end of that. NULL: without our entry, the variable is unset. */
char *write_without_own(char *to, const struct search_path *path, const char *value);
char *write_with_own(char *to, const struct search_path *path, const char *value);
size_t room_for_own(const struct search_path *path, const char *value);

/* fractions.c. A task's variables hold fractions of the real card, so that they still hold where the library is
 * lost. Under `view`, a process reads them as fractions of the visible card, and passes on what it was given. */
enum reader { ANY_PROGRAM = 1, PYTHON_WITHOUT_HOOK = 2, GETENV = 4 };
void fractions_start(const char *plan_text);
void fractions_show(enum reader readers); /* in `environ` */
void fractions_restore(enum reader readers);
char *fraction_for_getenv(const char *name, char *value);
char *fraction_as_given(char *variable);

/* environment.c. Takes the layers that this process is to carry from an environment. False: it has none. */
bool environment_read(char *const env[]);
void environment_hide(int argc, char **argv);

/* program.c: what is about to be executed. */
struct program {
	int folder; /* as for execveat: with an empty path, this is the file itself */
	const char *path;
	bool is_on_path;
};
struct program_kind {
	bool is_foreign; /* as a 32-bit program is, whose loader would complain of the library */
	bool is_setuid;
};
struct program_kind kind_of(struct program program);
bool is_here(const char *path);

/* carry.c. `start` makes the call with the environment that it is given, and gives 0 or an error number. */
struct launch {
	int (*start)(const struct launch *launch, char *const env[]);
	struct program program;
	char *const *argv, *const *env;
	void *more;
	bool is_kept; /* the environment becomes `environ`, which a child of vfork leaves to its parent */
};
int carry(const struct launch *launch);

/* exec.c: for those who bind to libc's own functions, past any that are preloaded. */
bool starts_programs(const char *function);
void exec_replace_in(const struct dl_phdr_info *libc);
