/* The syntax of --shardguard=. shardguard/option.py reads the same, and gives it its meaning. */
#include "option.h"

#include <regex.h>
#include <stdlib.h>
#include <string.h>

#define LAYER "(env|python|driver|view)"
#define SIZE "[0-9]{1,6}(\\.[0-9]{1,6})?([kKmMgG]([iI]?[bB])?)?"
#define WORD "(off|on|quiet|procs=[0-9]{1,5}|layers=" LAYER "(\\+" LAYER ")*|grow(=" SIZE ")?)"

/* For a word of the right form. */
static bool is_possible(const char *word)
{
	if (word[0] == 'p')
		return atoi(word + strlen("procs=")) >= 1 && atoi(word + strlen("procs=")) <= 65535;
	return !strstr(word, "view") || strstr(word, "driver");
}

bool option_is_valid(const char *value)
{
	char copy[OPTION_LONGEST + 1], *rest = copy;
	bool seen['z' + 1] = { false }; /* a word's first letter tells its topic, which no other word may have */
	regex_t form;

	if (!value || strlen(value) > OPTION_LONGEST || regcomp(&form, "^" WORD "(," WORD ")*$", REG_EXTENDED) != 0)
		return false;
	bool is_valid = regexec(&form, strcpy(copy, value), 0, NULL, 0) == 0;

	regfree(&form);
	for (char *word; is_valid && (word = strsep(&rest, ","));) {
		is_valid = is_possible(word) && !seen[(int)word[0]];
		seen[(int)word[0]] = true;
	}
	return is_valid;
}
