/*
 * The one message from slurmstepd to the agent: a header, the groups, then strings that each end in NUL.
 * Those are the installation's identity, the facts, and the plugstack line's words.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "launch.h"

/* Change the number with this message, `struct shared` or `enum channel`. */
#define VERSION "shardguard 1"

struct header {
	char version[16];
	int64_t started_ms;
	uint32_t uid, gid, tasks, timeout_ms, group_count, fact_count, word_count, unused;
};

/* Differs between two installations, and after one was replaced. shardguard/node/warm.py has the same. */
bool handoff_identity(char *identity, const char *library)
{
	struct stat policy;

	snprintf(identity, LONGEST_IDENTITY, "%s/policy.so", library);
	if (stat(identity, &policy) != 0)
		return false;
	snprintf(identity, LONGEST_IDENTITY, "%s %llu %lld", library, (unsigned long long)policy.st_ino,
		 policy.st_mtim.tv_sec * 1000000000LL + policy.st_mtim.tv_nsec);
	return true;
}

static bool append(char *request, size_t *length, const void *data, size_t size)
{
	if (size > LONGEST_REQUEST - *length)
		return false;
	if (size)
		memcpy(request + *length, data, size);
	*length += size;
	return true;
}

/* Gives the length, or 0 where the launch does not fit. */
size_t handoff_encode(char *request, const char *identity, const struct launch *launch)
{
	struct header header = {
		.version = VERSION, .started_ms = launch->started_ms, .uid = launch->uid, .gid = launch->gid,
		.tasks = launch->tasks, .timeout_ms = launch->timeout_ms, .group_count = launch->group_count,
		.fact_count = launch->fact_count, .word_count = launch->word_count,
	};
	size_t length = 0;
	bool fits = append(request, &length, &header, sizeof header) &&
		    append(request, &length, launch->groups, launch->group_count * sizeof(gid_t)) &&
		    append(request, &length, identity, strlen(identity) + 1);

	for (int i = 0; fits && i < launch->fact_count + launch->word_count; i++) {
		const char *text = i < launch->fact_count ? launch->facts[i] : launch->words[i - launch->fact_count];
		fits = append(request, &length, text, strlen(text) + 1);
	}
	return fits ? length : 0;
}

/* False for all but a whole request of this version and identity. `launch` points into `request`. */
bool handoff_decode(char *request, size_t length, const char *identity, struct launch *launch)
{
	struct header header;

	if (length <= sizeof header || length > LONGEST_REQUEST || request[length - 1] != '\0')
		return false;
	memcpy(&header, request, sizeof header);
	if (memcmp(header.version, VERSION, sizeof VERSION) != 0 || header.timeout_ms - 1 >= INT_MAX ||
	    header.group_count > (length - sizeof header - 1) / sizeof(gid_t) || header.fact_count > length ||
	    header.word_count > length)
		return false;

	char *text = request + sizeof header + header.group_count * sizeof(gid_t), *end = request + length;
	size_t wanted = header.fact_count + header.word_count, found = 0;
	char **strings = strcmp(text, identity) == 0 ? calloc(wanted + 1, sizeof *strings) : NULL;

	while (strings && (text += strlen(text) + 1) < end && found < wanted)
		strings[found++] = text;
	if (!strings || found < wanted || text != end) {
		free(strings);
		return false;
	}
	*launch = (struct launch){
		.uid = header.uid, .gid = header.gid, .tasks = header.tasks, .timeout_ms = header.timeout_ms,
		.started_ms = header.started_ms, .group_count = header.group_count,
		.fact_count = header.fact_count, .word_count = header.word_count,
		.groups = (gid_t *)(request + sizeof header), .facts = strings, .words = strings + header.fact_count,
	};
	return true;
}
