/* Memory that processes share as they do a card's. Each counts its own, so one that is killed or stopped at
 * any point leaves nothing half done. */
#define _GNU_SOURCE
#include "card.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static char path[PATH_MAX];
static struct machine *mapped;
static struct client *_Atomic self;
static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER;

static void forget_parent(void)
{
	self = NULL;
	pthread_mutex_init(&joining, NULL);
}

static void map_machine(void)
{
	Dl_info library;
	if (!dladdr(path, &library) || !strrchr(library.dli_fname, '/'))
		return;
	int folder = (int)(strrchr(library.dli_fname, '/') - library.dli_fname);
	snprintf(path, sizeof path, "%.*s/cards", folder, library.dli_fname);
	int fd = open(path, O_RDWR | O_CLOEXEC);
	if (fd < 0)
		return;
	struct stat file;
	if (fstat(fd, &file) || file.st_size != sizeof *mapped) {
		fprintf(stderr, "simulated GPU: card.h and cards.py disagree about %s\n", path);
		abort();
	}
	void *address = mmap(NULL, sizeof *mapped, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	if (address != MAP_FAILED)
		mapped = address;
	pthread_atfork(NULL, NULL, forget_parent);
}

struct machine *machine(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, map_machine);
	return mapped;
}

/* The kernel checks the device cgroup in access() too, and answers EPERM: devcgroup_inode_permission(). */
bool may_open(const char *format, unsigned number)
{
	char file[PATH_MAX];
	int length = snprintf(file, sizeof file, "%s/", mapped->device_folder);
	snprintf(file + length, sizeof file - (size_t)length, format, number);
	return !*mapped->device_folder || !access(file, R_OK) || errno != EPERM;
}

/* CUDA and NVML number only what they can open, which Slurm's gres_use_local_device_index() relies on. */
unsigned open_cards(uint32_t parent, int cards[MAX_CARDS])
{
	unsigned count = 0;
	for (unsigned i = 0; i < MAX_CARDS; i++) {
		const struct card *card = &mapped->cards[i];
		if (!card->total || card->parent != parent || !may_open("nvidia%u", parent ? parent - 1 : i))
			continue;
		if (!parent || may_open("nvidia-caps/nvidia-cap%u", card->capability))
			cards[count++] = (int)i;
	}
	return count;
}

static bool lock(int fd, uint32_t index, short type)
{
	struct flock byte = {.l_type = type, .l_whence = SEEK_SET, .l_start = index, .l_len = 1};
	return fcntl(fd, F_OFD_SETLK, &byte) == 0;
}

static void clear(struct client *client)
{
	for (uint32_t card = 0; card < MAX_CARDS; card++) {
		client->used[card] = client->unlisted[card] = 0;
		client->listed[card] = client->busy[card] = 0;
	}
	for (int i = 0; i < MAX_SLICES; i++)
		client->slices[i].microseconds = 0;
	client->slices_set = 0;
	mapped->frees++;
	client->pid = 0;
}

void machine_reap(void)
{
	int fd = -1;
	for (uint32_t i = 0; i < mapped->clients_seen; i++) {
		struct client *client = &mapped->clients[i];
		if (!client->pid || client->pretended || client == self)
			continue;
		if (fd < 0)
			fd = open(path, O_RDWR | O_CLOEXEC);
		/* A read lock keeps newcomers out, and does not look like life to other reapers. */
		if (lock(fd, i, F_RDLCK)) {
			if (!client->pretended)
				clear(client);
			lock(fd, i, F_UNLCK);
		}
	}
	if (fd >= 0)
		close(fd);
}

static struct client *claim(int fd)
{
	for (uint32_t i = 0; i < MAX_CLIENTS; i++) {
		struct client *client = &mapped->clients[i];
		if (client->pid || !lock(fd, i, F_WRLCK))
			continue;
		if (client->pid) {
			lock(fd, i, F_UNLCK);
			continue;
		}
		/* A mapping keeps the lock once the descriptor is closed: until exit or exec, and not in a child. */
		madvise(mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0), 1, MADV_DONTFORK);
		uint32_t seen = mapped->clients_seen;
		while (seen <= i && !atomic_compare_exchange_weak(&mapped->clients_seen, &seen, i + 1))
			;
		client->pid = (uint32_t)getpid();
		return client;
	}
	fprintf(stderr, "simulated GPU: no room for another process in %s\n", path);
	abort();
}

static struct client *join(void)
{
	if (self)
		return self;
	pthread_mutex_lock(&joining);
	if (!self) {
		machine_reap();
		int fd = open(path, O_RDWR | O_CLOEXEC);
		self = claim(fd);
		close(fd);
	}
	pthread_mutex_unlock(&joining);
	return self;
}

static uint64_t sum(int card)
{
	uint64_t total = 0;
	for (uint32_t i = 0, seen = mapped->clients_seen; i < seen; i++)
		total += mapped->clients[i].used[card];
	return total;
}

uint64_t card_used(int card)
{
	machine_reap();
	/* Memory that passed from one process to another during the sum would be counted twice. */
	for (;;) {
		uint64_t frees = mapped->frees, total = sum(card);
		if (frees == mapped->frees)
			return total;
	}
}

uint64_t card_used_with_instances(int card)
{
	uint64_t used = card_used(card);
	for (int i = 0; i < MAX_CARDS; i++)
		used += mapped->cards[i].parent == (uint32_t)card + 1 ? card_used(i) : 0;
	return used;
}

void card_uuid(int card, unsigned char uuid[16])
{
	const char *text = mapped->cards[card].uuid + strlen("GPU");
	for (int i = 0; i < 16; i++, text += 2) {
		text += *text == '-';
		sscanf(text, "%2hhx", &uuid[i]);
	}
}

bool card_take(int index, uint64_t bytes, enum visibility visibility)
{
	struct card *card = &mapped->cards[index];
	if (bytes > card->total)
		return false;
	join()->used[index] += bytes;
	join()->unlisted[index] += visibility == UNLISTED ? bytes : 0;
	uint64_t peak = card->peak;
	if (sum(index) <= peak)
		return true;
	uint64_t used = card_used(index);
	if (used > card->total) {
		card_give(index, bytes, visibility);
		return false;
	}
	while (peak < used && !atomic_compare_exchange_weak(&card->peak, &peak, used))
		;
	return true;
}

void card_give(int card, uint64_t bytes, enum visibility visibility)
{
	join()->unlisted[card] -= visibility == UNLISTED ? bytes : 0;
	join()->used[card] -= bytes;
	mapped->frees++;
}

void card_list_process(int card, bool listed)
{
	join()->listed[card] = listed ? LISTED_COMPUTE : 0;
}

struct slice *card_keep_slice(struct slice *place, int card, uint32_t microseconds)
{
	struct client *client = join();
	for (int i = 0; !place && i < MAX_SLICES; i++)
		place = client->slices[i].microseconds ? NULL : &client->slices[i];
	if (place) {
		place->card = (uint32_t)card;
		place->microseconds = microseconds;
	}
	client->slices_set++;
	return place;
}
