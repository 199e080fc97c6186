/* Our entries in LD_PRELOAD and PYTHONPATH. Taking one out gives back the user's value, byte for byte. */
#include "carrying.h"

struct search_path preload = {"LD_PRELOAD", ": ", "/libshardguard.so", ':', NULL};
/* Python takes an empty entry for the working directory, and an empty variable for none. */
struct search_path python_path = {"PYTHONPATH", ":", "/shardguard/hook/site", '/', NULL};

const struct search_path *path_of(const char *variable, const char **value)
{
	const struct search_path *path = *variable == 'L' ? &preload : &python_path;
	return (*value = value_in(variable, path->name)) ? path : NULL;
}

static bool is_own(const struct search_path *path, const char *entry, size_t length)
{
	size_t ending = strlen(path->ending);
	length -= length && entry[length - 1] == path->after_own;
	return length >= ending && !memcmp(entry + length - ending, path->ending, ending);
}

const char *own_entry(const struct search_path *path, const char *value, size_t *length)
{
	for (const char *entry = value; entry; entry = entry[*length] ? entry + *length + 1 : NULL)
		if (is_own(path, entry, *length = strcspn(entry, path->separators))) {
			*length -= entry[*length - 1] == path->after_own;
			return entry;
		}
	return NULL;
}

/* False if the user's value is unset. */
static bool write_users(char *to, const struct search_path *path, const char *value)
{
	bool is_set = false, is_empty = false;
	size_t length;
	for (const char *entry = value; entry; entry = entry[length] ? entry + length + 1 : NULL) {
		if (is_own(path, entry, length = strcspn(entry, path->separators))) {
			is_empty |= entry[length - 1] == path->after_own;
			continue;
		}
		to = mempcpy(to, entry - is_set, length + is_set); /* with its separator */
		is_set = true;
	}
	*to = '\0';
	return is_set || is_empty;
}

/* An entry that the value has already, perhaps of another installation, is moved to the front if it exists. */
bool write_path(char *to, const struct search_path *path, const char *value, bool with_own)
{
	to = stpcpy(stpcpy(to, path->name), "=");
	if (!with_own)
		return write_users(to, path, value);
	size_t length;
	const char *own = own_entry(path, value, &length);
	if (own)
		*(char *)mempcpy(to, own, length) = '\0';
	to = own && is_here(to) ? to + length : stpcpy(to, path->own);
	*to = !write_users(to + 1, path, value) ? '\0' : to[1] ? ':' : path->after_own;
	return true;
}

size_t room_for_own(const struct search_path *path, const char *value)
{
	return strlen(path->name) + strlen(path->own ?: "") + strlen(value ?: "") + sizeof "=::";
}
