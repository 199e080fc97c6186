/* Looks at the file that is about to be executed. System calls are made directly, past other preloaded libraries
 * and with no cancellation point. In doubt, a program is taken to be of this library's kind. */
#include <limits.h>

#include "carrying.h"

extern const ElfW(Ehdr) __ehdr_start __attribute__((visibility("hidden"))); /* this library's header */

struct beginning {
	union {
		ElfW(Ehdr) elf;
		char text[256]; /* as much as the kernel reads of a script */
	};
	struct stat status;
};

bool is_here(const char *path)
{
	return !syscall(SYS_faccessat, AT_FDCWD, path, R_OK);
}

/* False if the file is not one that a search of PATH would end at. */
static bool read_beginning(int folder, const char *path, struct beginning *beginning)
{
	*beginning = (struct beginning){.text = ""};
	if (*path && syscall(SYS_faccessat, folder, path, X_OK))
		return false;
	long fd = *path ? syscall(SYS_openat, folder, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY) : folder;
	bool is_file = fd < 0 || syscall(SYS_pread64, fd, beginning->text, sizeof beginning->text - 1, 0L) >= 0;
	syscall(SYS_fstat, fd, &beginning->status);
	if (*path && fd >= 0)
		syscall(SYS_close, fd);
	return is_file;
}

static void search(const char *name, struct beginning *beginning)
{
	char path[PATH_MAX];
	const char *folder = find_value(environ, "PATH") ?: "/bin:/usr/bin";
	do {
		size_t length = strcspn(folder, ":");
		if (length + strlen(name) + sizeof "/" <= sizeof path) {
			strcpy(stpcpy(mempcpy(path, folder, length), length ? "/" : ""), name);
			if (read_beginning(AT_FDCWD, path, beginning))
				return;
		}
		folder += length;
	} while (*folder++);
}

COLD enum program_kind kind_of(const struct launch *launch)
{
	struct beginning beginning = {.text = ""}, script;
	if (launch->is_on_path && *launch->path && !strchr(launch->path, '/'))
		search(launch->path, &beginning);
	else
		read_beginning(launch->folder, launch->path, &beginning);
	if (!memcmp(beginning.text, "#!", 2)) {
		script = beginning;
		char *interpreter = script.text + 2 + strspn(script.text + 2, " \t");
		interpreter[strcspn(interpreter, " \t\n")] = '\0';
		read_beginning(AT_FDCWD, interpreter, &beginning);
	}
	if (!memcmp(beginning.elf.e_ident, ELFMAG, SELFMAG) &&
	    (beginning.elf.e_ident[EI_CLASS] != ELFCLASS64 || beginning.elf.e_machine != __ehdr_start.e_machine))
		return FOREIGN;
	return beginning.status.st_mode & S_ISUID ? SETUID : ORDINARY;
}
