/* Reads the plan, and finds a device's share in it. */
#include "accounts.h"

#define SPACES " \t\n\v\f\r"

enum { LONGEST_COUNT = 19, UUID_DIGITS = 2 * UUID_SIZE };

/* FNV-1a */
uint64_t digest(const void *bytes, size_t length)
{
	uint64_t hash = 0xcbf29ce484222325u;
	for (size_t i = 0; i < length; i++)
		hash = (hash ^ ((const unsigned char *)bytes)[i]) * 0x100000001b3u;
	return hash;
}

/* What follows the key in the first word that begins with it, or NULL. */
static const char *find_word(const char *text, const char *key)
{
	for (; *(text += strspn(text, SPACES)); text += strcspn(text, SPACES))
		if (!strncmp(text, key, strlen(key)))
			return text + strlen(key);
	return NULL;
}

bool read_count(const char *text, const char *ends, uint64_t *count)
{
	size_t length = 0;
	for (*count = 0; length < LONGEST_COUNT && text[length] >= '0' && text[length] <= '9'; length++)
		*count = *count * 10 + (uint64_t)(text[length] - '0');
	return length && strchr(ends, text[length]);
}

/* Of a repeated key the last number counts, as in shardguard/plan.py. */
int64_t plan_number(const char *text, const char *key, int64_t otherwise)
{
	int64_t found = otherwise;
	for (uint64_t number; (text = find_word(text, key)); text += strcspn(text, SPACES))
		if (read_count(text, SPACES, &number))
			found = (int64_t)least(number, INT64_MAX);
	return found;
}

/* Copies a word's field, and gives the next one. A field that is too long for any GPU's name is left empty. */
static const char *read_field(const char *text, char field[NAME_SIZE])
{
	size_t length = strcspn(text, "," SPACES);
	*(char *)mempcpy(field, text, length < NAME_SIZE ? length : 0) = '\0';
	return text + length + (text[length] == ',');
}

static const char *read_share(const char *text, struct share *share)
{
	text = read_field(read_field(text, share->id), share->uuid);
	uint64_t *counts[] = {&share->memory, &share->total, &share->job, &share->step, &share->procs};
	for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
		char digits[NAME_SIZE];
		text = read_field(text, digits);
		if (!read_count(digits, "", counts[i]))
			return "a gpu= is not ID,UUID,MEMORY,TOTAL,JOB,STEP,PROCS";
	}
	if (!share->job || !share->step || !share->procs || share->job > share->total || share->step > share->total)
		return "a gpu= has impossible counts";
	return NULL;
}

static bool has_uuid(const struct share *share)
{
	return *share->uuid || strchr(share->id, '-');
}

const char *plan_parse(const char *text, struct plan *plan)
{
	const char *step = find_word(text, "step=") ?: "", *gres = find_word(text, "gres=shard");
	const char *slices = find_word(text, "slices=") ?: "";
	*plan = (struct plan){.step = digest(step, strcspn(step, SPACES)), .view = plan_number(text, "view=", 0) == 1};
	plan->reserve = (uint64_t)plan_number(text, "reserve=", 0);
	plan->headroom = (uint64_t)plan_number(text, "headroom=", 0);
	read_field(gres ? gres - strlen("shard") : "", plan->gres);
	plan->by_size = (uint64_t)plan_number(text, "by_size=", 0);
	const char *sizes = read_field(find_word(text, "larger=") ?: "", plan->larger);
	if (read_count(sizes, ",", &plan->larger_memory) && (sizes = strchr(sizes, ',')))
		read_count(sizes + 1, SPACES, &plan->larger_total);
	for (; (text = find_word(text, "gpu=")); text += strcspn(text, SPACES)) {
		struct share *share = &plan->shares[plan->count];
		const char *fault = plan->count == MAX_GPUS ? "it names more than 64 GPUs" : read_share(text, share);
		if (fault)
			return fault;
		char digits[NAME_SIZE];
		slices = read_field(slices, digits);
		share->slice = read_count(digits, "", &share->slice) ? share->slice : 0;
		plan->has_slices |= share->slice > 0;
		plan->lacks_uuid |= !has_uuid(share);
		plan->count++;
	}
	return plan->count ? NULL : "it names no GPU";
}

int uuid_parse(const char *name, unsigned char uuid[UUID_SIZE])
{
	static const char hex[] = "0123456789abcdef0123456789ABCDEF";
	if (strncmp(name, "GPU-", 4) && strncmp(name, "MIG-", 4))
		return 0;
	int count = 0;
	for (name += 4; *name; name++) {
		const char *digit = strchr(hex, *name);
		if (*name == '-')
			continue;
		if (!digit || count == UUID_DIGITS)
			return 0;
		int shift = count % 2 ? 0 : 4;
		uuid[count / 2] = (unsigned char)((uuid[count / 2] & ~(15 << shift)) | (digit - hex) % 16 << shift);
		count++;
	}
	return count;
}

/* Whether the share's uuid, or else its id, is this UUID or its beginning: those digits then change nothing. */
static bool spells(const struct share *share, const unsigned char uuid[UUID_SIZE])
{
	unsigned char spelt[UUID_SIZE];
	memcpy(spelt, uuid, UUID_SIZE);
	return uuid_parse(*share->uuid ? share->uuid : share->id, spelt) && !memcmp(spelt, uuid, UUID_SIZE);
}

/* Without a UUID, a share's id is the card's index: under ConstrainDevices, Slurm and NVML both count only the
 * step's cards. Where there are as many cards as the plan has, and the ids are others, their order counts. */
static const struct share *own_share(const struct plan *plan, const struct device *device)
{
	const struct share *by_index = NULL;
	bool by_order = device->count == plan->count;
	for (const struct share *share = plan->shares; share < plan->shares + plan->count; share++) {
		if (spells(share, device->uuid))
			return share;
		uint64_t index;
		if (!read_count(share->id, "", &index))
			continue;
		if (!*share->uuid && !by_index && device->count && index == (uint64_t)device->index)
			by_index = share;
		by_order &= index >= (uint64_t)device->count || index == (uint64_t)(share - plan->shares);
	}
	return !by_order ? by_index : has_uuid(&plan->shares[device->index]) ? NULL : &plan->shares[device->index];
}

static const struct share *smallest(const struct plan *plan)
{
	const struct share *best = plan->shares;
	for (const struct share *share = best; share < plan->shares + plan->count; share++) {
		unsigned __int128 own = (unsigned __int128)share->step * best->total;
		unsigned __int128 other = (unsigned __int128)best->step * share->total;
		if (own < other || (own == other && (unsigned __int128)share->job * best->total <
							    (unsigned __int128)best->job * share->total))
			best = share;
	}
	return best;
}

static uint64_t portion(uint64_t memory, uint64_t shards, uint64_t total)
{
	return (uint64_t)((unsigned __int128)memory * shards / total);
}

/* tests/helpers/cases/device_matching.json states the rules, which the Python hook follows too. */
struct limits plan_limits(const struct plan *plan, const struct device *device)
{
	const struct share *named = own_share(plan, device), *share = named ?: smallest(plan);
	uint64_t memory = (named || plan->count == 1) && share->memory ? share->memory : device->memory;
	uint64_t job = portion(memory, share->job, share->total);
	uint64_t step = least(portion(memory, share->step, share->total), job);
	return (struct limits){share, named, job, step, plan->view ? least(plan->reserve, step / 2) : 0};
}
