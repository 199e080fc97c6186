/* The requests of NVIDIA's kernel driver that the library reads or makes. Comments give their names in NVIDIA's
 * open kernel modules. Each offset was compared with the compiled headers of all 193 tags from 515.43.04 to 595.45.04.
 * Left out, since they allocate nothing new: export and import by file descriptor, fabric and multicast memory,
 * physical memory and memory lists. No request here is large enough for NV_ESC_IOCTL_XFER_CMD to wrap it. */
#pragma once

#include <stdint.h>

enum { KERNEL_TYPE = 'F', READ_AND_WRITE = 3 }; /* of the request's number */

/* NV_ESC_* */
enum {
	ESC_ALLOC_MEMORY = 0x27,
	ESC_FREE = 0x29,
	ESC_CONTROL = 0x2a,
	ESC_ALLOC = 0x2b,
	ESC_DUPLICATE = 0x34,
	ESC_HEAP = 0x4a,
	ESC_CARD_INFO = 0xc8,
};

enum {
	CLASS_SYSTEM_MEMORY = 0x3e,
	CLASS_VIDEO_MEMORY = 0x40,
	CLASS_DEVICE = 0x80,
	CLASS_SUBDEVICE = 0x2080,
	CLASS_CHANNEL_GROUP = 0xa06c,
	CLASS_GPU_INSTANCE = 0xc637, /* of MIG */
	CLASS_COMPUTE_INSTANCE = 0xc638,
};

/* How the requests about an object begin. Handles are the client's own. */
struct kernel_object {
	uint32_t client, parent, handle;
};

/* How NVOS21_PARAMETERS and NVOS64_PARAMETERS begin. The status is in one of the words that follow. */
struct kernel_alloc {
	struct kernel_object object;
	uint32_t class;
	void *parameters;
};
enum { SHORT_ALLOC = 32, OLD_ALLOC = 40, USUAL_ALLOC = 48, USUAL_STATUS = 40, STATUS_NO_MEMORY = 0x51 };

/* How NV_MEMORY_ALLOCATION_PARAMS begins. The size comes back rounded up to whole pages. */
struct kernel_memory {
	uint32_t unread[6], attributes, also_unread[9];
	uint64_t size;
};
enum { PAGE_SIZE_SHIFT = 23, HUGE_PAGES = 3, LOCATION_SHIFT = 25, ONLY_VIRTUAL = 0x80000 };

/* nv_ioctl_nvos02_parameters_with_fd. It gives no video memory. */
struct kernel_alloc_memory {
	struct kernel_object object;
	uint32_t class, flags;
	void *address;
	uint64_t last_byte;
	uint32_t status, padding, fd;
};

/* NVOS32_PARAMETERS. Where an allocation's attributes and size lie depends on the function. */
struct kernel_heap {
	uint32_t client, parent, function, unread[2], status;
	uint32_t also_unread[5], handle, type, flags, words[6];
	uint64_t range_size, size, rest[11];
};
enum { HEAP_SURFACE = 1, HEAP_SIZE = 2, HEAP_FREE = 3, HEAP_TILED = 6, HEAP_RANGE = 14 };

/* NVOS00_PARAMETERS. An object's children go with it. */
struct kernel_free {
	struct kernel_object object;
	uint32_t status;
};

/* NVOS55_PARAMETERS. Memory lasts until its last handle is freed. */
struct kernel_duplicate {
	struct kernel_object object;
	uint32_t source_client, source, flags, status;
};

/* NVOS54_PARAMETERS */
struct kernel_control {
	uint32_t client, handle, command, flags;
	void *parameters;
	uint32_t size, status;
};

/* NV2080_CTRL_CMD_FB_GET_INFO_V2 has a count and then the figures. Its length differs between releases, so the
 * library itself asks with the first revision. Sizes are in KiB. */
#define CONTROL_FIGURES 0x20801301u
#define CONTROL_FIGURES_V2 0x20801303u
struct kernel_figure {
	uint32_t index, value;
};
struct kernel_figures {
	uint32_t count;
	struct kernel_figure *list;
};
/* 7 to 10 are all totals. NVML's is the total RAM, and CUDA's the heap. */
enum { FIGURE_RAM = 7, FIGURE_TOTAL_RAM, FIGURE_HEAP, FIGURE_MAPPABLE, FIGURE_FREE = 0x16, FIGURE_USABLE = 0x20 };

#define CONTROL_TIME_SLICE 0xa06c0103u /* NVA06C_CTRL_CMD_SET_TIMESLICE: microseconds, in 64 bits */
#define CONTROL_GPU_ID 0x20800142u /* NV2080_CTRL_CMD_GPU_GET_ID */
#define CONTROL_GPU_UUID 0x2080014au /* NV2080_CTRL_CMD_GPU_GET_GID_INFO */
struct kernel_gpu_uuid {
	uint32_t index, flags, length;
	unsigned char uuid[256];
};
enum { UUID_AS_BYTES = 2 };

#define CONTROL_INSTANCE_UUID 0xc6380101u /* NVC638_CTRL_CMD_GET_UUID */
struct kernel_instance_uuid {
	unsigned char uuid[16];
	char text[41];
};

#define CONTROL_INSTANCES 0xc6370104u /* NVC637_CTRL_EXEC_PARTITIONS_GET_ACTIVE_IDS */
enum { MOST_INSTANCES = 8 };
struct kernel_instances {
	uint32_t count, ids[MOST_INSTANCES];
	char uuids[MOST_INSTANCES][41];
};

/* nv_ioctl_card_info_t */
enum { MOST_CARDS = 32 };
struct kernel_card {
	uint8_t valid;
	uint32_t pci[3], id, unread[9], minor, name[3];
};
