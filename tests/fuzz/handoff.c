/* libFuzzer's entry for the agent's reader of slurmstepd's request, which runs as root. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "../../spank/launch.h"

#define IDENTITY "/lib 1 2"

/* What is accepted must encode to a request of the same length. */
static bool accepts(const char *data, size_t size)
{
	static char again[LONGEST_REQUEST];
	char *request = memcpy(malloc(size), data, size); /* of the exact size, for the sanitizer */
	struct launch launch;
	bool accepted = handoff_decode(request, size, IDENTITY, &launch);

	if (accepted) {
		assert(launch.timeout_ms > 0 && handoff_encode(again, IDENTITY, &launch) == size);
		free(launch.facts);
	}
	free(request);
	return accepted;
}

/* The input is tried as a request, and then as a change to a well-formed one. */
int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
	static char request[LONGEST_REQUEST];
	char *text = strndup(data, size), *facts[] = { "job=7", text }, *words[] = { "mode=report" };
	gid_t groups[] = { 100, 101 };
	struct launch launch = { .timeout_ms = 1, .group_count = 2, .fact_count = 2, .word_count = 1,
				 .groups = groups, .facts = facts, .words = words };
	size_t length = handoff_encode(request, IDENTITY, &launch);

	accepts(data, size);
	assert(accepts(request, length));
	for (size_t i = 0; i < size && i < length; i++)
		request[i] ^= data[i];
	accepts(request, length);
	free(text);
	return 0;
}
