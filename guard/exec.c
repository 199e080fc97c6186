/* libc's ways to start a program. They do not call each other through the loader, so each is replaced. */
#include <spawn.h>

#include "carrying.h"

#ifndef SYS_execveat /* as in the headers of glibc 2.17 */
#define SYS_execveat (SYS_execve == 59 ? 322 : 281)
#endif

static int fail(int error)
{
	errno = error;
	return -1;
}

static int start_exec(const struct launch *launch, char *const env[])
{
	(launch->is_on_path ? NEXT(execvpe) : NEXT(execve))(launch->path, launch->argv, env);
	return errno;
}

static int own_execve(const char *path, char *const argv[], char *const env[])
{
	return fail(carry(&(struct launch){start_exec, AT_FDCWD, path, false, argv, .env = env}));
}

static int own_execvpe(const char *name, char *const argv[], char *const env[])
{
	return fail(carry(&(struct launch){start_exec, AT_FDCWD, name, true, argv, .env = env}));
}

static int own_execv(const char *path, char *const argv[])
{
	return own_execve(path, argv, environ);
}

static int start_by_environ(const struct launch *launch, char *const env[])
{
	char **given = environ;
	environ = (char **)env;
	NEXT(execvp)(launch->path, launch->argv);
	environ = given;
	return errno;
}

/* Another preloaded library, such as fakechroot, may wrap execvp and not execvpe. It must still get the call. */
static int own_execvp(const char *name, char *const argv[])
{
	if (!is_wrapped("execvp") && !is_wrapped("execvpe"))
		return own_execvpe(name, argv, environ);
	return fail(carry(&(struct launch){start_by_environ, AT_FDCWD, name, true, argv, environ, .is_kept = true}));
}

#define WITH_LIST(name, call)                                     \
	static int own_##name(const char *path, char *first, ...) \
	{                                                         \
		size_t count = 1;                                 \
		va_list words;                                    \
		va_start(words, first);                           \
		for (char *word = first; word; count++)           \
			word = va_arg(words, char *);             \
		va_end(words);                                    \
		char *argv[count];                                \
		va_start(words, first);                           \
		for (size_t i = 0; i < count; i++)                \
			argv[i] = i ? va_arg(words, char *) : first; \
		int result = call;                                \
		va_end(words);                                    \
		return result;                                    \
	}
WITH_LIST(execl, own_execv(path, argv))
WITH_LIST(execlp, own_execvp(path, argv))
WITH_LIST(execle, own_execve(path, argv, va_arg(words, char **)))

/* Without flags it is fexecve. glibc has execveat only from 2.34 on. */
static int start_at(const struct launch *launch, char *const env[])
{
	if (launch->more)
		syscall(SYS_execveat, launch->folder, launch->path, launch->argv, env, *(int *)launch->more);
	else
		NEXT(fexecve)(launch->folder, launch->argv, env);
	return errno;
}

static int own_fexecve(int fd, char *const argv[], char *const env[])
{
	return fail(carry(&(struct launch){start_at, fd, "", false, argv, .env = env}));
}

static int own_execveat(int folder, const char *path, char *const argv[], char *const env[], int flags)
{
	return fail(carry(&(struct launch){start_at, folder, path, false, argv, env, .more = &flags}));
}

static int start_spawn(const struct launch *launch, char *const env[])
{
	void **more = launch->more;
	__typeof__(posix_spawn) *spawn = launch->is_on_path ? NEXT(posix_spawnp) : NEXT(posix_spawn);
	return spawn(more[0], launch->path, more[1], more[2], launch->argv, env);
}

static int own_posix_spawn(pid_t *pid, const char *path, void *actions, void *options, char **argv, char **env)
{
	return carry(&(struct launch){
		start_spawn, AT_FDCWD, path, false, argv, env, .more = (void *[]){pid, actions, options}});
}

static int own_posix_spawnp(pid_t *pid, const char *name, void *actions, void *options, char **argv, char **env)
{
	return carry(&(struct launch){
		start_spawn, AT_FDCWD, name, true, argv, env, .more = (void *[]){pid, actions, options}});
}

/* system and popen take no environment, and `environ` is every thread's. So the shell that they start sets the
 * variables, and becomes another that has the library. */
struct shell_call {
	const char *command, *mode; /* popen's, or NULL */
	int status;
	FILE *stream;
};

/* The line takes the place of the command, so it must fit in one argument. False if it does not. */
static bool add_word(char **to, const char *end, const char *before, const char *text)
{
	for (*to = stpcpy(stpcpy(*to, before), "'"); *text && *to < end; text++)
		*to = *text == '\'' ? stpcpy(*to, "'\\''") : mempcpy(*to, text, 1);
	*to = stpcpy(*to, "'");
	return *to < end;
}

static bool is_among(const char *variable, char *const env[])
{
	while (env && *env && *env != variable && (**env != *variable || strcmp(*env, variable)))
		env++;
	return env && *env;
}

static int start_shell(const struct launch *launch, char *const env[])
{
	struct shell_call *call = launch->more;
	size_t size = LONGEST_STRING + 64;
	char *line = NULL, *to = NULL;
	bool fits = true;
	for (size_t i = 0; fits && env && env[i]; i++) {
		if (is_among(env[i], launch->env))
			continue;
		if (!line && !(to = line = map_memory(size)))
			return errno = ENOMEM;
		fits = add_word(&to, line + LONGEST_STRING, to == line ? "export " : " ", env[i]);
	}
	if (line && fits) /* the last word is $0 */
		fits = add_word(&to, line + LONGEST_STRING, "; exec /bin/sh -c -- ", call->command) &&
		       add_word(&to, line + LONGEST_STRING, " ", "sh");
	if (fits && call->mode)
		call->stream = NEXT(popen)(line ?: call->command, call->mode);
	else if (fits)
		call->status = NEXT(system)(line ?: call->command);
	if (line)
		munmap(line, size);
	return fits ? 0 : E2BIG;
}

static struct shell_call call_shell(const char *command, const char *mode)
{
	struct shell_call call = {command, mode, -1, NULL};
	struct launch launch = {start_shell, AT_FDCWD, command ? "/bin/sh" : NULL, false,
				(char *[]){(char *)command, NULL}, environ, .more = &call};
	if (carry(&launch) == E2BIG) /* libc has its own way to fail */
		start_shell(&launch, launch.env);
	return call;
}

static int own_system(const char *command)
{
	return call_shell(command, NULL).status;
}

static FILE *own_popen(const char *command, const char *mode)
{
	return call_shell(command, mode).stream;
}

/* By an alias, since libc's headers declare that no argument is NULL, and Linux takes a NULL environment. */
#define EXPORTED(name) \
	__asm__(".globl " #name "\n.type " #name ", %function\n.set " #name ", own_" #name);
STARTERS(EXPORTED)

bool starts_programs(const char *function)
{
#define OR_IS(name) || !strcmp(function, #name)
	return false STARTERS(OR_IS);
}

/* Not where another library stands between this one and libc: its call of libc's function would come back here. */
void exec_replace_in(const struct dl_phdr_info *libc)
{
#define REPLACE(name)                                                          \
	if (preload.own && protection(libc, (uintptr_t)NEXT_ADDRESS(name), 1)) \
		redirect_symbol(libc, #name, own_##name, NULL);
	STARTERS(REPLACE)
}

/* For the plugin, which loads the library into a task just before slurmstepd executes it. Slurm's TaskProlog and
 * other plugins may still replace the task's variables in between. */
EXPORT void shardguard_adopt(char *const env[])
{
	void *_Atomic original = NULL;
	struct dl_phdr_info libc;
	next_functions[NEXT_dl_iterate_phdr] = any_definition("dl_iterate_phdr"); /* here libc comes first */
	if (!environment_read(env) || !find_object("libc.so", &libc))
		return;
	redirect_symbol(&libc, "execve", own_execve, &original);
	next_functions[NEXT_execve] = original;
	redirect_bindings(&original, (void *[]){own_execve, NULL});
}
