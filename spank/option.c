/* The syntax of --shardguard=. shardguard/option.py reads the same, and gives it its meaning. */
#include "option.h"

#include <stdlib.h>
#include <string.h>

bool option_is_valid(const char *value)
{
	static const char procs[] = "procs=";

	if (!value)
		return false;
	if (strcmp(value, "off") == 0 || strcmp(value, "on") == 0)
		return true;
	if (strstr(value, procs) != value)
		return false;

	const char *count = value + strlen(procs);
	size_t digits = strspn(count, "0123456789");
	return digits <= 5 && count[digits] == '\0' && atoi(count) >= 1 && atoi(count) <= 65535;
}
