/* libFuzzer over the environment that the library gives a new program. An input is the parent's variables, with a
 * zero byte after each. `make test SUITE=fuzz FUZZERS=carrying` runs it. */
#include <assert.h>
#include <stdlib.h>

#include "carrying.h"

#define LIBRARY "/p/libshardguard.so"
#define HOOK "/p/shardguard/hook/site"

enum { MOST_VARIABLES = 256 };

/* In place of the files that look at the machine. */
char *inherited[3] = {PLAN_VARIABLE "=gpu=0,,0,4,1,1,1", LEDGER_VARIABLE "=/p/ledger"};
struct plan plan;
static enum program_kind kind;

bool guarding(void)
{
	return true;
}

enum program_kind kind_of(const struct launch *launch UNUSED)
{
	return kind;
}

bool is_here(const char *path)
{
	return !strncmp(path, "/p/", 3);
}

struct job_variables find_plan(char *const env[] UNUSED)
{
	return (struct job_variables){0};
}

/* The variable without our entry, or "" where that leaves it unset. Its buffer is exact, so an overrun is seen. */
static char *users(const struct search_path *path, char *const env[])
{
	const char *value = find_value(env, path->name);
	char *variable = malloc(room_for_own(path, value));
	write_path(variable, path, value, true);
	if (!write_path(variable, path, value, false))
		*variable = '\0';
	return variable;
}

static bool has(char *const env[], const char *variable)
{
	while (*env && strcmp(*env, variable))
		env++;
	return *env;
}

static int examine(const struct launch *launch, char *const env[])
{
	const struct search_path *paths[] = {&preload, &python_path};
	const char *value;
	size_t length;
	for (int i = 0; i < 2; i++) {
		char *before = users(paths[i], launch->env), *after = users(paths[i], env);
		/* A foreign program gets an empty LD_PRELOAD in place of one that had only our entry. */
		assert(!strcmp(before, after) || (!*before && kind == FOREIGN && !strcmp(after, "LD_PRELOAD=")));
		free(before);
		free(after);
	}
	for (char *const *given = launch->env; *given; given++)
		assert(has(env, *given) || path_of(*given, &value));

	bool is_left_out = find_variable(launch->env, RECORD_VARIABLE) || find_variable(launch->env, PLAN_VARIABLE) ||
			   find_variable(launch->env, "LD_TRACE_LOADED_OBJECTS");
	value = find_value(env, preload.name);
	assert(is_left_out || own_entry(&preload, value, &length) == (kind == FOREIGN ? NULL : value));
	assert(is_left_out || (find_variable(env, PLAN_VARIABLE) && find_variable(env, python_path.name)));
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *env[MOST_VARIABLES + 1] = {NULL};
	preload.own = LIBRARY;
	python_path.own = HOOK;
	kind = size % 5 ? ORDINARY : FOREIGN;
	for (size_t count = 0, at = 0; at < size && count < MOST_VARIABLES; at += strlen(env[count++]) + 1)
		env[count] = strndup((const char *)data + at, size - at);
	carry(&(struct launch){.start = examine, .path = "/bin/true", .argv = (char *[]){"true", NULL}, .env = env});
	for (char **variable = env; *variable; variable++)
		free(*variable);
	return 0;
}
