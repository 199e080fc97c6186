/* Our entries in LD_PRELOAD and PYTHONPATH. Taking one out gives back the user's value, byte for byte. */
#include "carrying.h"

struct search_path preload = {"LD_PRELOAD", ": ", "/libshardguard.so", ':', NULL};
/* Python takes an empty entry for the working directory, and an empty variable for none. */
struct search_path python_path = {"PYTHONPATH", ":", "/shardguard/hook/site", '/', NULL};

static bool is_own(const struct search_path *path, struct span entry)
{
	size_t ending = strlen(path->ending), length = entry.length;
	length -= length && entry.start[length - 1] == path->after_own;
	return length >= ending && !memcmp(entry.start + length - ending, path->ending, ending);
}

/* Moves on to the value's next entry, or to its first. */
static bool next_entry(const struct search_path *path, const char *value, struct span *entry)
{
	if (!value || (entry->start && !entry->start[entry->length]))
		return false;
	entry->start = entry->start ? entry->start + entry->length + 1 : value;
	entry->length = strcspn(entry->start, path->separators);
	return true;
}

struct span own_entry(const struct search_path *path, const char *value)
{
	for (struct span entry = {0}; next_entry(path, value, &entry);)
		if (is_own(path, entry))
			return (struct span){entry.start, entry.length - (entry.start[entry.length - 1] == '/')};
	return (struct span){0};
}

static char *write_users(char *to, const struct search_path *path, const char *value)
{
	bool is_set = false, is_empty = false;
	for (struct span entry = {0}; next_entry(path, value, &entry);) {
		if (is_own(path, entry)) {
			is_empty |= entry.start[entry.length - 1] == path->after_own;
			continue;
		}
		to = mempcpy(to, entry.start - is_set, entry.length + is_set); /* with its separator */
		is_set = true;
	}
	*to = '\0';
	return is_set || is_empty ? to + 1 : NULL;
}

char *write_without_own(char *to, const struct search_path *path, const char *value)
{
	return write_users(stpcpy(stpcpy(to, path->name), "="), path, value);
}

/* An entry that the value has already, perhaps of another installation, is moved to the front if it exists. */
char *write_with_own(char *to, const struct search_path *path, const char *value)
{
	struct span own = own_entry(path, value);
	to = stpcpy(stpcpy(to, path->name), "=");
	char *own_end = mempcpy(to, own.start ?: "", own.length);
	*own_end = '\0';
	to = own.start && is_here(to) ? own_end : stpcpy(to, path->own);
	char *end = write_users(to + 1, path, value);
	*to = !end ? '\0' : to[1] ? ':' : path->after_own;
	return end ?: to + 1;
}

size_t room_for_own(const struct search_path *path, const char *value)
{
	return strlen(path->name) + strlen(path->own ?: "") + strlen(value ?: "") + sizeof "=::";
}
