/* Reads environments without getenv, which a shell replaces with its own, and keeps copies without malloc. */
#include "base.h"

size_t count_variables(char *const env[])
{
	size_t count = 0;
	while (env && env[count])
		count++;
	return count;
}

const char *value_in(const char *variable, const char *name)
{
	while (*name && *variable == *name)
		variable++, name++;
	return !*name && *variable == '=' ? variable + 1 : NULL;
}

char **find_variable(char *const env[], const char *name)
{
	for (; env && *env; env++)
		if (value_in(*env, name))
			return (char **)env;
	return NULL;
}

const char *find_value(char *const env[], const char *name)
{
	char **variable = find_variable(env, name);
	return variable ? value_in(*variable, name) : NULL;
}

void *map_memory(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	return memory == MAP_FAILED ? NULL : memory;
}

void *keep_memory(size_t size)
{
	static void *arena[2048] __attribute__((section(".bss.arena"))); /* after the small variables, on their page */
	static _Atomic size_t used;
	size_t words = size / sizeof *arena + 1, start = atomic_fetch_add(&used, words);
	return start + words <= sizeof arena / sizeof *arena ? arena + start : map_memory(size);
}

char *kept_text(const char *prefix, const char *text, size_t most)
{
	size_t length = text ? strnlen(text, most) : 0;
	char *copy = text ? keep_memory(strlen(prefix) + length + 1) : NULL;
	if (copy)
		memcpy(stpcpy(copy, prefix), text, length);
	return copy;
}
