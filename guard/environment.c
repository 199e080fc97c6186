/* What a program sees of its environment: the user's own LD_PRELOAD and PYTHONPATH.
 *
 * Our entries are hidden in a copy of `environ`. The kernel's array keeps them, for Go programs, which read that
 * one and start their children without libc. */
#include "carrying.h"

#define IN_PYTHON "Py_IsInitialized"

static bool skips_site;

/* A Go or static launcher may have replaced PYTHONPATH. The record of edits still has the hook's folder. */
static const char *find_hook(char *const env[])
{
	size_t length;
	const char *hook = own_entry(&python_path, find_value(env, python_path.name), &length);
	if (hook)
		return kept_text("", hook, length);
	const char *word = strstr(find_value(env, RECORD_VARIABLE) ?: "", " PYTHONPATH=/");
	return word ? kept_text("", strchr(word, '/'), strcspn(strchr(word, '/'), " ")) : NULL;
}

/* All is copied, since a program may write its title over the kernel's strings. */
bool environment_read(char *const env[])
{
	struct job_variables given = find_plan(env);
	const char *library = own_object() ? own_object()->l_name : "";
	if (!given.plan || !*given.plan || *library != '/')
		return false;
	inherited[0] = kept_text(PLAN_VARIABLE "=", given.plan, LONGEST_STRING);
	inherited[1] = kept_text(LEDGER_VARIABLE "=", given.ledger, LONGEST_STRING);
	python_path.own = find_hook(env);
	preload.own = inherited[0] ? library : NULL;
	return preload.own;
}

/* NULL: the user's variable is unset. */
static char *without_own(char *variable)
{
	const char *value;
	const struct search_path *path = path_of(variable, &value);
	char *shown = path && strstr(value, path->ending) ? keep_memory(strlen(variable) + 1) : NULL;
	return !shown ? variable : write_path(shown, path, value, false) ? shown : NULL;
}

/* Whether Python's options have -S, under which the hook would not run. */
static bool has_option_s(int argc, char **argv)
{
	for (int i = 1; i < argc && argv[i][0] == '-'; i++) {
		const char *letter = argv[i][1] == '-' ? "" : argv[i] + strcspn(argv[i], "ScmWX");
		if (*letter && strchr("Scm", *letter))
			return *letter == 'S';
		i += *letter && !letter[1]; /* the value of -W or -X */
	}
	return false;
}

/* The copy ends in three NULLs, which is an empty auxiliary vector to a program that looks for that there. */
void environment_hide(int argc, char **argv)
{
	char **copy = keep_memory((count_variables(environ) + 3) * sizeof *copy), **end = copy;
	if (!copy)
		return;
	for (char **variable = environ; *variable; variable++)
		if ((*end = without_own(*variable)))
			end++;
	environ = copy;
	fraction_scale = (uint64_t)plan_number(value_in(inherited[0], PLAN_VARIABLE), "scale=", 0);
	bool is_python = any_definition(IN_PYTHON);
	skips_site = is_python && has_option_s(argc, argv);
	fractions_convert(is_python ? ANY_PROGRAM | PYTHON_WITHOUT_HOOK : ANY_PROGRAM, TO_VISIBLE_CARD);
}

/* Python asks getenv for its search path, and fills os.environ from `environ`. So it alone is told of the hook. */
static char *with_hook(char *value)
{
	char *variable = keep_memory(room_for_own(&python_path, value));
	if (!variable)
		return value;
	write_path(variable, &python_path, value, true);
	fractions_convert(PYTHON_WITHOUT_HOOK, TO_REAL_CARD);
	return variable + strlen(python_path.name) + 1;
}

/* Allocators and sanitizers call this before any constructor has run. */
EXPORT EARLY char *getenv(const char *name)
{
	char *value = NEXT(getenv)(name);
	if (LIKELY(!preload.own || (*name != 'P' && *name != 'J')))
		return value;
	if (strcmp(name, python_path.name))
		return fraction_for_getenv(name, value);
	bool wants_hook = python_path.own && !skips_site && is_beside(__builtin_return_address(0), IN_PYTHON);
	return wants_hook ? with_hook(value) : value;
}
