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

static bool is(struct span span, const char *text)
{
	return span.length == strlen(text) && !memcmp(span.start, text, span.length);
}

/* Takes what stands before the separator, and the separator, off the front of `rest`. */
static struct span cut(struct span *rest, char separator)
{
	const char *end = memchr(rest->start, separator, rest->length);
	struct span front = {rest->start, end ? (size_t)(end - rest->start) : rest->length};
	size_t taken = front.length + (end != NULL);
	*rest = (struct span){rest->start + taken, rest->length - taken};
	return front;
}

static bool read_count(struct span digits, uint64_t *count)
{
	*count = 0;
	if (!digits.length || digits.length > LONGEST_COUNT)
		return false;
	for (size_t i = 0; i < digits.length; i++) {
		if (digits.start[i] < '0' || digits.start[i] > '9')
			return false;
		*count = *count * 10 + (uint64_t)(digits.start[i] - '0');
	}
	return true;
}

/* One that is too long for any GPU's names none. */
static void read_name(struct span text, char name[NAME_SIZE])
{
	size_t length = text.length < NAME_SIZE ? text.length : 0;
	memcpy(name, text.start, length);
	name[length] = '\0';
}

static const char *read_share(struct span fields, struct share *share)
{
	read_name(cut(&fields, ','), share->id);
	read_name(cut(&fields, ','), share->uuid);
	uint64_t *counts[] = {&share->memory, &share->total, &share->job, &share->step, &share->procs};
	for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
		if (!read_count(cut(&fields, ','), counts[i]))
			return "a gpu= is not ID,UUID,MEMORY,TOTAL,JOB,STEP,PROCS";
	if (!share->job || !share->step || !share->procs || share->job > share->total || share->step > share->total)
		return "a gpu= has impossible counts";
	return NULL;
}

int64_t step_number(const char *name, size_t length)
{
	uint64_t number;
	return read_count((struct span){name, length}, &number) && number <= UINT32_MAX ? (int64_t)number : -1;
}

int64_t plan_number(const char *text, const char *key, int64_t otherwise)
{
	uint64_t number;
	for (; *(text += strspn(text, SPACES)); text += strcspn(text, SPACES))
		if (!strncmp(text, key, strlen(key)) &&
		    read_count((struct span){text + strlen(key), strcspn(text, SPACES) - strlen(key)}, &number))
			return (int64_t)least(number, INT64_MAX);
	return otherwise;
}

static bool has_uuid(const struct share *share)
{
	return *share->uuid || strchr(share->id, '-');
}

const char *plan_parse(const char *text, struct plan *plan)
{
	*plan = (struct plan){.step = digest("", 0), .reserve = (uint64_t)plan_number(text, "reserve=", 0)};
	plan->headroom = (uint64_t)plan_number(text, "headroom=", 0);
	while (*(text += strspn(text, SPACES))) {
		struct span value = {text, strcspn(text, SPACES)};
		text += value.length;
		struct span key = cut(&value, '=');
		if (is(key, "step")) {
			plan->step = digest(value.start, value.length);
		} else if (is(key, "view")) {
			plan->view = is(value, "1");
		} else if (is(key, "gres") && !strncmp(value.start, "shard", strlen("shard"))) {
			read_name(value, plan->gres);
		} else if (is(key, "gpu")) {
			const char *fault = plan->count == MAX_GPUS ? "it names more than 64 GPUs"
								    : read_share(value, &plan->shares[plan->count++]);
			if (fault)
				return fault;
			plan->lacks_uuid |= !has_uuid(&plan->shares[plan->count - 1]);
		}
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
		if (!read_count((struct span){share->id, strlen(share->id)}, &index))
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
