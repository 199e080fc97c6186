/* The simulated cards: one file, beside the libraries, that every process maps. cards.py mirrors its layout. */
#ifndef SIMGPU_CARD_H
#define SIMGPU_CARD_H

#include <stdbool.h>
#include <stdint.h>

#define API __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))

enum { MAX_CARDS = 16, MAX_CLIENTS = 16384, MAX_SLICES = 16, USUAL_SLICE = 2048 };
enum { SLICES_TAKEN, SLICES_ONLY_USUAL, SLICES_REFUSED, SLICES_OF_SERVER };
enum { LISTED_COMPUTE = 1, LISTED_GRAPHICS = 2, LISTED_MPS = 4 };
enum { FAULT_HANG = 1, FAULT_INIT = 2, FAULT_USE_UNKNOWN = 4, FAULT_LOST = 8, FAULT_HOST_PIDS = 16 };
/* nvml.h lets each of these calls answer NOT_SUPPORTED. A GB10 does so for its memory. */
enum { FAULT_NO_MEMORY = 32, FAULT_NO_MINOR = 64, FAULT_NO_UUID = 128 };

/* A card, or a MIG instance of one. */
struct card {
	uint64_t total;
	_Atomic uint64_t peak;
	uint32_t mig;
	_Atomic uint32_t nvml_faults;
	uint32_t parent; /* for an instance, its card's index plus 1; else 0 */
	uint32_t gpu_instance, compute_instance;
	uint32_t is_unified; /* its memory is the host's */
	uint32_t capability; /* the number of the compute instance's file in nvidia-caps */
	char uuid[48];
	char name[96];
};

/* A process. It is alive for as long as the byte at its index in the file is locked for writing. */
struct client {
	_Atomic uint32_t pid;
	_Atomic uint32_t pretended; /* entered by a test, and alive until the test removes it */
	_Atomic uint8_t listed[MAX_CARDS];
	_Atomic uint64_t used[MAX_CARDS];
	_Atomic uint64_t unlisted[MAX_CARDS]; /* the part of that which NVML charges to no process */
	_Atomic uint32_t busy[MAX_CARDS]; /* the percentage of the card's time that a test has NVML report */
	_Atomic uint32_t slices_set; /* how often the kernel has taken a time slice */
	struct slice {
		_Atomic uint32_t card, microseconds; /* 0 microseconds: unused */
	} slices[MAX_SLICES]; /* of its channel groups. Nothing is scheduled by them */
};

struct machine {
	uint32_t count; /* of cards, after which come the instances */
	_Atomic uint32_t clients_seen; /* no client at or past this index was ever used */
	_Atomic uint64_t frees;
	_Atomic uint64_t nvml_calls, time_queries;
	uint64_t context_bytes, module_bytes, reserved_bytes, channel_bytes;
	uint32_t has_device, alloc_size, status_offset, video_class; /* how the kernel driver is asked for memory */
	uint32_t slicing; /* one of SLICES_* */
	uint32_t tells_time; /* whether NVML reports the processes' `busy` */
	char device_folder[256]; /* stands for /dev; empty where device cgroups do not count */
	struct card cards[MAX_CARDS];
	struct client clients[MAX_CLIENTS];
};

/* NULL where the file is missing, which stands for a machine without the kernel driver. */
struct machine *machine(void);
/* Gives the memory of dead processes back. */
void machine_reap(void);

/* False where a device cgroup denies this process the file, given by its path under /dev. */
bool may_open(const char *format, unsigned number);
/* Lists the cards that this process may open; with `parent` above 0, that card's instances. Gives how many. */
unsigned open_cards(uint32_t parent, int cards[MAX_CARDS]);

/* `card` is an index into machine()->cards, not a CUDA ordinal. None of these waits for another process. */
enum visibility { LISTED, UNLISTED };
bool card_take(int card, uint64_t bytes, enum visibility visibility);
void card_give(int card, uint64_t bytes, enum visibility visibility);
uint64_t card_used(int card);
uint64_t card_used_with_instances(int card);
void card_uuid(int card, unsigned char uuid[16]);
/* Whether NVML lists this process on the card. */
void card_list_process(int card, bool listed);
/* Keeps a time slice in `place`, or with NULL in a vacant one, which it gives. NULL: there is none. */
struct slice *card_keep_slice(struct slice *place, int card, uint32_t microseconds);

#endif
