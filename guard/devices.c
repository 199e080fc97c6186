/* Which GPU stands behind a client's handles. A client opens a device, and under that a subdevice, which tells its
 * UUID. Under MIG it then enters a GPU instance and a compute instance, whose memory and sizes the device then has. */
#include <sys/sysinfo.h>

#include "kernel.h"

#define ASK(object, command, answer) kernel_control(call, object, command, &answer, sizeof answer)

struct holding *device_of(uint32_t client, uint32_t handle)
{
	struct holding *found = holdings_find(OBJECTS, OBJECT_KEY(client, handle));
	return found && found->device != handle ? holdings_find(OBJECTS, OBJECT_KEY(client, found->device)) : found;
}

struct holding copy_of_device(uint32_t client, uint32_t handle)
{
	LOCK_FOR_SCOPE();
	const struct holding *found = device_of(client, handle);
	return found ? *found : (struct holding){0};
}

static int why_denied(const struct kernel_card *card)
{
	char path[32];
	snprintf(path, sizeof path, "/dev/nvidia%u", card->minor);
	return access(path, R_OK) ? errno : 0;
}

/* As NVML and Slurm number the cards: among those that the process may open as it may this one, and in PCI order,
 * which is that of their ids. */
static void find_index(const struct call *call, struct kernel_object subdevice, struct device *device)
{
	struct kernel_card cards[MOST_CARDS] = {0};
	uint32_t id = 0;
	if (!ASK(subdevice, CONTROL_GPU_ID, id) || !kernel_ask(call, ESC_CARD_INFO, cards, sizeof cards))
		return;
	for (const struct kernel_card *own = cards; own < cards + MOST_CARDS; own++)
		for (int i = 0; own->valid && own->id == id && i < MOST_CARDS; i++)
			if (cards[i].valid && why_denied(&cards[i]) == why_denied(own))
				device->count++, device->index += cards[i].id < id;
}

/* A card in MIG mode tells no size until the client is in an instance. One without RAM uses the host's. */
static void find_size(const struct call *call, struct kernel_object subdevice, struct device *device)
{
	struct kernel_figure list[] = {{FIGURE_TOTAL_RAM, 0}, {FIGURE_HEAP, 0}};
	struct kernel_figures figures = {2, list};
	struct sysinfo host;
	if (!ASK(subdevice, CONTROL_FIGURES, figures))
		return;
	device->is_unified = !list[0].value && !sysinfo(&host);
	device->memory = device->is_unified ? (uint64_t)host.totalram * host.mem_unit : (uint64_t)list[1].value << 10;
}

/* Only NVIDIA's driver answers with a UUID, so no other device's handles ever become holdings. */
COLD void open_subdevice(const struct call *call, struct kernel_object object)
{
	struct kernel_gpu_uuid answer = {.flags = UUID_AS_BYTES};
	struct device card = {0};
	if (!ASK(object, CONTROL_GPU_UUID, answer) || answer.length != UUID_SIZE)
		return;
	memcpy(card.uuid, answer.uuid, UUID_SIZE);
	find_size(call, object, &card);
	if (plan.lacks_uuid)
		find_index(call, object, &card);
	LOCK_FOR_SCOPE();
	struct holding holding = {.gpu = gpu_enter(&card), .class = CLASS_SUBDEVICE, .device = object.parent};
	holdings_add(OBJECTS, OBJECT_KEY(object.client, object.handle), holding);
	holdings_add(OBJECTS, OBJECT_KEY(object.client, object.parent), holding);
}

/* NVML need not enter a compute instance to ask for sizes. In a GPU instance, the step's own stands for all. */
static bool name_instance(const struct call *call, struct kernel_object object, uint32_t class, struct device *device)
{
	struct kernel_instance_uuid own = {0};
	struct kernel_instances all = {0};
	if (class == CLASS_COMPUTE_INSTANCE)
		return ASK(object, CONTROL_INSTANCE_UUID, own) && uuid_parse(own.text, device->uuid);
	for (uint32_t i = ASK(object, CONTROL_INSTANCES, all) ? least(all.count, MOST_INSTANCES) : 0; i--;)
		if (uuid_parse(all.uuids[i], device->uuid) && plan_limits(&plan, device).is_named)
			return true;
	return false;
}

/* A GPU instance's holding has its card, which the device is again afterwards. */
static void leave_instance(const struct holding *instance)
{
	struct holding *device = device_of((uint32_t)(instance->key >> 32), instance->device);
	if (device && instance->class == CLASS_GPU_INSTANCE)
		device->gpu = instance->gpu;
}

COLD void enter_instance(const struct call *call, struct kernel_object object, uint32_t class)
{
	lock();
	const struct holding *parent = holdings_find(OBJECTS, OBJECT_KEY(object.client, object.parent));
	uint32_t subdevice = !parent ? 0 : class == CLASS_GPU_INSTANCE ? object.parent : parent->parent;
	unlock();
	struct device instance = {0};
	bool is_named = subdevice && name_instance(call, object, class, &instance);
	if (is_named)
		find_size(call, (struct kernel_object){object.client, 0, subdevice}, &instance);
	LOCK_FOR_SCOPE();
	struct holding *device = device_of(object.client, object.parent);
	if (device) {
		struct holding holding = {.gpu = device->gpu, .end = leave_instance, .class = class,
					.parent = object.parent, .device = device->device};
		if (is_named)
			device->gpu = gpu_enter(&instance);
		holdings_add(OBJECTS, OBJECT_KEY(object.client, object.handle), holding);
	}
}
