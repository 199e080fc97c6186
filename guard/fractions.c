/* Converts the frameworks' fractions from the real card to the visible one. The plan's `scale=` is the one total
 * over the other, in millionths. Where the hook runs, it does this itself for all that Python reads. */
#include "carrying.h"

#define TORCH_KEY "per_process_memory_fraction:"

enum { MILLION = 1000000, BILLION = 1000000000, NUMBER_SIZE = sizeof "100.000000000" };

struct conversion {
	char *shown, *given; /* as NAME=VALUE */
};

static struct fraction {
	const char *name;
	enum reader reader;
	enum { PLAIN, JAXS, PERCENT, IN_SETTINGS } form;
	const struct conversion *_Atomic last;
} fractions[] = {
	{"SHARDGUARD_FRACTION", ANY_PROGRAM, PLAIN, NULL},
	{"XLA_PYTHON_CLIENT_MEM_FRACTION", PYTHON_WITHOUT_HOOK, JAXS, NULL},
	{"XLA_CLIENT_MEM_FRACTION", PYTHON_WITHOUT_HOOK, JAXS, NULL},
	{"CUPY_GPU_MEMORY_LIMIT", PYTHON_WITHOUT_HOOK, PERCENT, NULL},
	{"PYTORCH_ALLOC_CONF", GETENV, IN_SETTINGS, NULL},
	{"PYTORCH_CUDA_ALLOC_CONF", GETENV, IN_SETTINGS, NULL},
	{"JULIA_CUDA_HARD_MEMORY_LIMIT", GETENV, PERCENT, NULL},
};
enum { FRACTIONS = sizeof fractions / sizeof *fractions };
#define EACH_FRACTION(each) \
	for (struct fraction *each = fractions; fraction_scale && each < fractions + FRACTIONS; each++)

uint64_t fraction_scale;

/* Reads digits with or without a point, in billionths. Gives their end. */
static const char *read_decimal(const char *text, uint64_t *billionths)
{
	uint64_t place = BILLION;
	for (*billionths = 0; *text >= '0' && *text <= '9'; text++)
		*billionths = least(*billionths * 10 + (uint64_t)(*text - '0') * BILLION, 1000ull * BILLION);
	for (text += *text == '.'; *text >= '0' && *text <= '9'; text++)
		*billionths += (uint64_t)(*text - '0') * (place /= 10);
	return text;
}

/* Always with nine decimals, so that it is not mistaken for a value that the program has set. */
static char *write_decimal(char *to, uint64_t billionths)
{
	for (uint64_t place = 100ull * BILLION; place; place /= 10) {
		if (billionths >= place || place <= BILLION)
			*to++ = (char)('0' + billionths / place % 10);
		if (place == BILLION)
			*to++ = '.';
	}
	return to;
}

/* Then the program means a part of the card that it sees, and leaves the rest to its other processes. */
static bool preallocates_above_share(uint64_t billionths)
{
	const char *setting = find_value(environ, "XLA_PYTHON_CLIENT_PREALLOCATE") ?: "";
	return strcmp(setting, "false") && strcmp(setting, "False") && strcmp(setting, "0") && guarding() &&
	       (unsigned __int128)billionths * plan.shares[0].total > (unsigned __int128)plan.shares[0].step * BILLION;
}

static const struct conversion *convert(const struct fraction *fraction, const char *variable)
{
	const char *number = strchr(variable, '=') + 1, *key = number;
	while (fraction->form == IN_SETTINGS && (key = strstr(key, TORCH_KEY)))
		key += strlen(TORCH_KEY), number = key + strspn(key, " ");
	if (fraction->form == IN_SETTINGS && number[-1] == '=')
		return NULL;
	uint64_t given, whole = fraction->form == PERCENT ? 100ull * BILLION : BILLION;
	const char *rest = read_decimal(number, &given);
	if (fraction->form == PLAIN && rest - number == sizeof "0.000000000" - 1)
		return NULL; /* `explain --exports` has converted it, for a shell that may lack the library */
	if (!given || given > whole || (fraction->form == PERCENT ? *rest != '%' : !strchr(", ", *rest)) ||
	    (fraction->form == JAXS && preallocates_above_share(given)))
		return NULL;
	size_t size = strlen(variable) + 1;
	struct conversion *made = keep_memory(sizeof *made + 2 * size + NUMBER_SIZE);
	if (made) {
		unsigned __int128 shown = ((unsigned __int128)given * fraction_scale + MILLION - 1) / MILLION;
		made->given = memcpy(made + 1, variable, size);
		made->shown = made->given + size;
		char *end = mempcpy(made->shown, variable, (size_t)(number - variable));
		strcpy(write_decimal(end, shown < whole ? (uint64_t)shown : whole), rest);
	}
	return made;
}

static char *as_shown(struct fraction *fraction, char *variable)
{
	const struct conversion *last = fraction->last;
	if (!last || (strcmp(variable, last->given) && strcmp(variable, last->shown))) {
		if (!(last = convert(fraction, variable)))
			return variable;
		fraction->last = last;
	}
	return last->shown;
}

char *fraction_as_given(char *variable)
{
	EACH_FRACTION(each) {
		const struct conversion *last = *variable == *each->name ? each->last : NULL;
		if (last && !strcmp(variable, last->shown))
			return last->given;
	}
	return variable;
}

void fractions_convert(enum reader readers, enum direction direction)
{
	EACH_FRACTION(each) {
		char **place = each->reader & readers ? find_variable(environ, each->name) : NULL;
		if (place)
			*place = direction == TO_VISIBLE_CARD ? as_shown(each, *place) : fraction_as_given(*place);
	}
}

char *fraction_for_getenv(const char *name, char *value)
{
	char **place;
	EACH_FRACTION(each)
		if (each->reader == GETENV && !strcmp(name, each->name) && (place = find_variable(environ, name)))
			return as_shown(each, *place) + strlen(name) + 1;
	return value;
}
