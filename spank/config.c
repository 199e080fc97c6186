#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "plugin.h"

#define LONGEST_TIMEOUT_S 3600 /* as in shardguard/settings.py */

/* "0.5" gives 500; a bad value gives 0. strtod alone would take more than the policy does. */
static int milliseconds(const char *text)
{
	char *end;
	double seconds = strtod(text, &end);

	if (*end || text[strspn(text, "0123456789.")] || seconds <= 0 || seconds > LONGEST_TIMEOUT_S)
		return 0;
	return seconds < 0.001 ? 1 : (int)(seconds * 1000 + 0.5);
}

void config_read(struct config *config, int count, char **words)
{
	*config = (struct config){ .timeout_ms = 5000, .state_dir = "/run/shardguard", .count = count, .words = words };
	for (int i = 0; i < count; i++) {
		char key[16], value[sizeof config->state_dir];
		char rest;

		/* %s stops at the carriage return of a file that was saved on Windows. */
		if (sscanf(words[i], " %15[^=]=%1024s %c", key, value, &rest) != 2)
			continue;
		if (strcmp(key, "timeout") == 0 && milliseconds(value))
			config->timeout_ms = milliseconds(value);
		else if (strcmp(key, "on_error") == 0)
			config->fail_on_error = strcasecmp(value, "fail") == 0;
		else if (strcmp(key, "state_dir") == 0 && value[0] == '/' && value[strspn(value, "/")])
			strcpy(config->state_dir, value);
	}
}
