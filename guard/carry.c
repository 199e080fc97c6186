/* The environment of a new program: the one that its parent gives it, with the layers put back. */
#include "carrying.h"

enum { MOST_ON_STACK = 8192, ADDED = 4 };
enum treatment { AS_GIVEN, PUT_FIRST, TAKEN_OUT };

struct cargo {
	enum treatment library, hook;
};

static size_t room_for(char *const env[])
{
	size_t room = room_for_own(&preload, NULL) + room_for_own(&python_path, NULL), count = count_variables(env);
	const struct search_path *path;
	const char *value;
	for (size_t i = 0; i < count; i++)
		if ((path = path_of(env[i], &value)))
			room += room_for_own(path, value);
	return room + (count + ADDED + 1) * sizeof *env;
}

/* Gives the variable, and moves `text` past it. */
static char *append_path(char **text, const struct search_path *path, const char *value, enum treatment treatment)
{
	char *variable = *text;
	write_path(variable, path, value, treatment == PUT_FIRST);
	*text += strlen(variable) + 1;
	return variable;
}

/* The variables that were missing follow the given ones. A ledger goes with its own plan alone. */
static void fill(char **list, char *const env[], struct cargo cargo)
{
	size_t count = count_variables(env);
	char *text = (char *)(list + count + ADDED + 1), **end = list + count;
	const char *value;
	for (size_t i = 0; i < count; i++) {
		const struct search_path *path = path_of(env[i], &value);
		enum treatment edit = !path ? AS_GIVEN : path == &preload ? cargo.library : cargo.hook;
		list[i] = edit == AS_GIVEN ? fraction_as_given(env[i]) : append_path(&text, path, value, edit);
	}
	if (cargo.library == PUT_FIRST && !find_variable(env, preload.name))
		*end++ = append_path(&text, &preload, NULL, PUT_FIRST);
	if (cargo.hook == PUT_FIRST && !find_variable(env, python_path.name))
		*end++ = append_path(&text, &python_path, NULL, PUT_FIRST);
	char **given = find_variable(env, PLAN_VARIABLE);
	if ((cargo.library == PUT_FIRST || cargo.hook == PUT_FIRST) && (!given || !strcmp(*given, inherited[0]))) {
		if (!given)
			*end++ = inherited[0];
		if (inherited[1] && !find_variable(env, LEDGER_VARIABLE))
			*end++ = inherited[1];
	}
	*end = NULL;
	/* Python's setproctitle finds the arguments just before the first variable, so that must not be one to copy. */
	char **plain = list;
	while (*plain && (path_of(*plain, &value) || value_in(*plain, "SHARDGUARD_FRACTION")))
		plain++;
	char *first = *plain ?: *list;
	memmove(list + 1, list, *plain ? (size_t)(plain - list) * sizeof *list : 0);
	*list = first;
}

/* Whether the kernel would take it. It allows a quarter of the stack's limit, within bounds. */
static bool has_room(const struct launch *launch, char *const env[])
{
	size_t total = strlen(launch->path) + 1;
	char *const *lists[] = {launch->argv, env};
	for (int i = 0; i < 2; i++)
		for (char *const *string = lists[i]; string && *string; string++) {
			size_t size = strlen(*string) + 1;
			if (size > LONGEST_STRING)
				return false;
			total += size + sizeof *string;
		}
	struct rlimit stack;
	return total <= LONGEST_STRING || getrlimit(RLIMIT_STACK, &stack) ||
	       total <= least(stack.rlim_cur / 4, 6 << 20);
}

/* It looks for room first, since an old glibc's posix_spawn does not report the kernel's error. */
static int start_in(char **list, const struct launch *launch, struct cargo cargo)
{
	if (!list)
		return ENOMEM;
	fill(list, launch->env, cargo);
	return !has_room(launch, list) && has_room(launch, launch->env) ? E2BIG : launch->start(launch, list);
}

/* A child of vfork cannot unmap what it executes with. It leaves that to its parent's next launch. */
static int start_with(const struct launch *launch, struct cargo cargo)
{
	static __thread struct mapping {
		char **list;
		size_t size;
		long owner;
	} left;
	size_t size = room_for(launch->env);
	if (size <= MOST_ON_STACK || launch->is_kept)
		return start_in(launch->is_kept ? keep_memory(size) : __builtin_alloca(size), launch, cargo);
	struct mapping own = {map_memory(size), size, syscall(SYS_getpid)};
	if (!own.list)
		return ENOMEM;
	if (left.list && left.owner != own.owner)
		munmap(left.list, left.size);
	left = own;
	int error = start_in(own.list, launch, cargo);
	left.list = NULL;
	munmap(own.list, size);
	return error;
}

/* A program starts without the library. shardguard/state/ledger.py says why the mark is a mode bit.
 * The job may have set the variable to any path, such as /dev/null, so only a private plain file is marked. */
static void mark_unguarded(void)
{
	const char *ledger = find_plan(environ).ledger ?: find_plan(inherited).ledger;
	struct stat file;
	if (ledger && !syscall(SYS_newfstatat, AT_FDCWD, ledger, &file, AT_SYMLINK_NOFOLLOW) &&
	    file.st_mode == (S_IFREG | S_IRUSR | S_IWUSR))
		syscall(SYS_fchmodat, AT_FDCWD, ledger, S_IRWXU);
}

/* The loader drops LD_PRELOAD for a setuid program, and these two go on to run the job's own commands. */
static void tell_of_setuid(const char *path)
{
	const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
	if ((strcmp(name, "sg") && strcmp(name, "newgrp")) || !syscall(SYS_getuid))
		return;
	mark_unguarded();
	say("%s is setuid and drops the driver layer, so what it starts is held only by each framework's own limit", name);
}

/* An environment that has an empty plan, or a record of edits that omits a layer, is to go without it. That is how
 * `shardguard exec` enters another job. A container may lack our files, and its loader would complain. `ldd`
 * would list the library as the program's own. */
static struct cargo cargo_for(const struct launch *launch)
{
	const char *record = find_value(launch->env, RECORD_VARIABLE);
	if (find_variable(launch->env, "LD_TRACE_LOADED_OBJECTS"))
		return (struct cargo){AS_GIVEN, AS_GIVEN};
	bool is_left_out = !*(find_value(launch->env, PLAN_VARIABLE) ?: "missing") ||
			   (record && !strstr(record, "LD_PRELOAD="));
	bool has_library = !is_left_out && is_here(preload.own);
	if (!has_library)
		mark_unguarded();
	if (is_left_out)
		return (struct cargo){AS_GIVEN, AS_GIVEN};
	bool has_hook = python_path.own && (!record || strstr(record, "PYTHONPATH=")) &&
			(has_library || is_here(python_path.own));
	enum program_kind kind = kind_of(launch);
	if (kind == SETUID && has_library)
		tell_of_setuid(launch->path);
	enum treatment library = kind == FOREIGN ? TAKEN_OUT : has_library ? PUT_FIRST : AS_GIVEN;
	return (struct cargo){library, has_hook ? PUT_FIRST : AS_GIVEN};
}

int carry(const struct launch *launch)
{
	if (!preload.own || !launch->path)
		return launch->start(launch, launch->env);
	struct cargo cargo = cargo_for(launch);
	int error = start_with(launch, cargo);
	enum treatment *layers[] = {&cargo.hook, &cargo.library};
	for (int i = 0; i < 2 && error == E2BIG && has_room(launch, launch->env); i++) {
		if (*layers[i] != PUT_FIRST)
			continue;
		say("%.200s starts without the %s layer, since its arguments and environment leave no room for it",
		    launch->path, i ? "driver" : "python");
		*layers[i] = TAKEN_OUT;
		if (i)
			mark_unguarded();
		error = start_with(launch, cargo);
	}
	return error;
}
