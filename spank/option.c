/* The syntax of --shardguard=. shardguard/option.py reads the same, and gives it its meaning. */
#include "option.h"

#include <stdlib.h>
#include <string.h>

enum { BAD = 0, SWITCH = 1, QUIET = 2, PROCS = 4, LAYERS = 8 };

static bool is_procs(const char *count)
{
	size_t digits = strspn(count, "0123456789");
	return digits <= 5 && count[digits] == '\0' && atoi(count) >= 1 && atoi(count) <= 65535;
}

static bool are_layers(char *names)
{
	bool has_driver = false, has_view = false;

	for (char *name; (name = strsep(&names, "+"));) {
		if (strcmp(name, "driver") == 0)
			has_driver = true;
		else if (strcmp(name, "view") == 0)
			has_view = true;
		else if (strcmp(name, "env") != 0 && strcmp(name, "python") != 0)
			return false;
	}
	return has_driver || !has_view;
}

/* What one word is about, or BAD. */
static int topic_of(char *word)
{
	const char *key = strsep(&word, "=");

	if (!word && (strcmp(key, "off") == 0 || strcmp(key, "on") == 0))
		return SWITCH;
	if (!word)
		return strcmp(key, "quiet") == 0 ? QUIET : BAD;
	if (strcmp(key, "procs") == 0)
		return is_procs(word) ? PROCS : BAD;
	return strcmp(key, "layers") == 0 && are_layers(word) ? LAYERS : BAD;
}

bool option_is_valid(const char *value)
{
	char copy[OPTION_LONGEST + 1], *rest = copy;
	int seen = 0;

	if (!value || strlen(value) > OPTION_LONGEST)
		return false;
	strcpy(copy, value);
	for (char *word; (word = strsep(&rest, ","));) {
		int topic = topic_of(word);

		if (topic == BAD || (seen & topic))
			return false;
		seen |= topic;
	}
	return true;
}
