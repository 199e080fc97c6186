/* libFuzzer's entry for the plugin's two parsers, which run as root. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "../../spank/option.h"
#include "../../spank/plugin.h"

int LLVMFuzzerTestOneInput(const char *data, size_t size)
{
	char *text = strndup(data, size), *words[8], *rest;
	struct config config;
	int count = 0;

	assert(!option_is_valid(text) || strlen(text) <= OPTION_LONGEST);
	for (char *word = strtok_r(text, " ", &rest); word && count < 8; word = strtok_r(NULL, " ", &rest))
		words[count++] = word;
	config_read(&config, count, words);
	assert(config.timeout_ms > 0 && config.timeout_ms <= 3600000 && config.state_dir[0] == '/');
	free(text);
	return 0;
}
