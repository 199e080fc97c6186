/* Hands the layers from each process to the next, and keeps them out of the variables that belong to the user.
 *
 * A new program may be started after vfork, in a signal handler or on a small stack. So nothing here calls malloc
 * or takes a lock on the way to one. */
#pragma once

#include "libcuda.h"

#define RECORD_VARIABLE "SHARDGUARD_WROTE"

/* search_paths.c: LD_PRELOAD and PYTHONPATH. shardguard/record.py knows our entries by the same endings. */
struct search_path {
	const char *name, *separators, *ending;
	char after_own; /* stands after our entry where the user's value is set and empty */
	const char *own; /* the entry that this process carries, or NULL */
};
extern struct search_path preload, python_path;
const struct search_path *path_of(const char *variable, const char **value); /* NULL: it is another variable */
/* Our entry in a value, which may be NULL, and its length. NULL: there is none. */
const char *own_entry(const struct search_path *path, const char *value, size_t *length);
/* Writes NAME=VALUE with our entry first, or with none. False: without our entry, the variable is unset. */
bool write_path(char *to, const struct search_path *path, const char *value, bool with_own);
size_t room_for_own(const struct search_path *path, const char *value);

/* fractions.c. A task's variables hold fractions of the real card, so that they still hold where the library is
 * lost. Under `view`, a process reads them as fractions of the visible card, and passes on what it was given. */
enum reader { ANY_PROGRAM = 1, PYTHON_WITHOUT_HOOK = 2, GETENV = 4 };
enum direction { TO_VISIBLE_CARD, TO_REAL_CARD };
extern uint64_t fraction_scale; /* the plan's `scale=`. 0: nothing is converted */
void fractions_convert(enum reader readers, enum direction direction); /* in `environ` */
char *fraction_for_getenv(const char *name, char *value);
char *fraction_as_given(char *variable);

/* environment.c. Takes the layers that this process is to carry from an environment. False: it has none. */
bool environment_read(char *const env[]);
void environment_hide(int argc, char **argv);

/* A call that starts a program. `start` makes it with the given environment, and gives 0 or an error number. */
struct launch {
	int (*start)(const struct launch *launch, char *const env[]);
	int folder; /* as for execveat: with an empty path, this is the file itself */
	const char *path;
	bool is_on_path;
	char *const *argv, *const *env;
	void *more;
	bool is_kept; /* the environment becomes `environ`, which a child of vfork leaves to its parent */
};

/* program.c. A foreign program is one like a 32-bit program, whose loader would complain of the library. */
enum program_kind { ORDINARY, FOREIGN, SETUID };
enum program_kind kind_of(const struct launch *launch);
bool is_here(const char *path);

int carry(const struct launch *launch); /* carry.c: makes the call, with the layers put back */

/* exec.c: for those who bind to libc's own functions, past any that are preloaded. */
bool starts_programs(const char *function);
void exec_replace_in(const struct dl_phdr_info *libc);
