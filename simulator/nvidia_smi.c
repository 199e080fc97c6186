/* A simulated nvidia-smi. Like NVIDIA's, it opens NVML with dlopen and finds each function with dlsym.
 *
 *     nvidia-smi [-L] [-i INDEX_OR_UUID] [--query-gpu=FIELD,... --format=csv[,noheader][,nounits]]
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NVIDIA's exit statuses. */
enum { BAD_ARGUMENT = 2, NO_SUCH_GPU = 6, NO_DRIVER = 9, NO_LIBRARY = 12, OTHER_ERROR = 255 };
enum { TEXT = 96, MOST_FIELDS = 64, MOST_PROCESSES = 1024 };
enum field { INDEX, UUID, NAME, DRIVER, TOTAL, RESERVED, USED, FREE, FIELDS };

static const char *const field_names[FIELDS] = {
	"index", "uuid", "name", "driver_version", "memory.total", "memory.reserved", "memory.used", "memory.free",
};

struct gpu {
	void *handle;
	char values[FIELDS][TEXT];
};

static void *nvml;

#define FAIL(status, ...) (fprintf(stderr, "simulated nvidia-smi: " __VA_ARGS__), fputc('\n', stderr), exit(status))

static void call(const char *name, uintptr_t first, uintptr_t second, uintptr_t third)
{
	int (*function)(uintptr_t, uintptr_t, uintptr_t) = dlsym(nvml, name);
	if (!function)
		FAIL(NO_LIBRARY, "NVML has no %s", name);
	int error = function(first, second, third);
	if (error)
		FAIL(error == NO_DRIVER ? NO_DRIVER : OTHER_ERROR, "%s gave error %d", name, error);
}
#define NVML(name, first, second, third) call(#name, (uintptr_t)(first), (uintptr_t)(second), (uintptr_t)(third))

static void read_gpu(unsigned index, struct gpu *gpu)
{
	struct {
		unsigned version;
		uint64_t total, reserved, free, used;
	} memory = {.version = sizeof memory | 2 << 24};
	NVML(nvmlDeviceGetHandleByIndex_v2, index, &gpu->handle, 0);
	NVML(nvmlDeviceGetUUID, gpu->handle, gpu->values[UUID], TEXT);
	NVML(nvmlDeviceGetName, gpu->handle, gpu->values[NAME], TEXT);
	NVML(nvmlSystemGetDriverVersion, gpu->values[DRIVER], TEXT, 0);
	NVML(nvmlDeviceGetMemoryInfo_v2, gpu->handle, &memory, 0);
	snprintf(gpu->values[INDEX], TEXT, "%u", index);
	uint64_t sizes[] = {memory.total, memory.reserved, memory.used, memory.free};
	for (int field = TOTAL; field <= FREE; field++)
		snprintf(gpu->values[field], TEXT, "%" PRIu64, sizes[field - TOTAL] >> 20);
}

static int read_fields(char *list, enum field fields[MOST_FIELDS])
{
	int count = 0;
	for (char *name = strtok(list, ", "); name && count < MOST_FIELDS; name = strtok(NULL, ", ")) {
		const char *plain = !strcmp(name, "gpu_name") || !strcmp(name, "gpu_uuid") ? name + 4 : name;
		enum field field = 0;
		while (field < FIELDS && strcmp(plain, field_names[field]))
			field++;
		if (field == FIELDS)
			FAIL(BAD_ARGUMENT, "the field \"%s\" is not simulated", name);
		fields[count++] = field;
	}
	return count;
}

static void print_csv(const struct gpu *gpus, unsigned count, char *query, const char *format)
{
	enum field fields[MOST_FIELDS];
	int columns = read_fields(query, fields);
	if (!columns || !strstr(format, "csv"))
		FAIL(BAD_ARGUMENT, "--query-gpu needs a field, and --format=csv");
	for (int i = 0; i < columns && !strstr(format, "noheader"); i++)
		printf("%s%s%s", field_names[fields[i]], fields[i] >= TOTAL ? " [MiB]" : "",
		       i + 1 < columns ? ", " : "\n");
	const char *unit = strstr(format, "nounits") ? "" : " MiB";
	for (const struct gpu *gpu = gpus; gpu < gpus + count; gpu++)
		for (int i = 0; i < columns; i++)
			printf("%s%s%s", gpu->values[fields[i]], fields[i] >= TOTAL ? unit : "",
			       i + 1 < columns ? ", " : "\n");
}

static void print_processes(const struct gpu *gpu)
{
	static struct {
		unsigned pid;
		uint64_t used;
		unsigned gpu_instance, compute_instance;
	} processes[MOST_PROCESSES];
	unsigned count = MOST_PROCESSES;
	NVML(nvmlDeviceGetComputeRunningProcesses_v3, gpu->handle, &count, processes);
	for (unsigned i = 0; i < count; i++) {
		char used[TEXT] = "N/A";
		if (processes[i].used != UINT64_MAX)
			snprintf(used, sizeof used, "%" PRIu64 "MiB", processes[i].used >> 20);
		printf("| %3s  %-28u %21s |\n", gpu->values[INDEX], processes[i].pid, used);
	}
}

static void print_table(const struct gpu *gpus, unsigned count)
{
	const char *rule = "+---------------------------------------------------------+";
	printf("%s\n| Simulated NVIDIA-SMI          Driver Version: %-9.9s |\n%s\n", rule, gpus->values[DRIVER], rule);
	printf("| GPU  %-28s %21s |\n", "Name", "Memory-Usage");
	for (const struct gpu *gpu = gpus; gpu < gpus + count; gpu++)
		printf("| %3s  %-28.28s %6sMiB / %6sMiB |\n", gpu->values[INDEX], gpu->values[NAME], gpu->values[USED],
		       gpu->values[TOTAL]);
	printf("%s\n| GPU  %-28s %21s |\n", rule, "PID", "GPU Memory");
	for (const struct gpu *gpu = gpus; gpu < gpus + count; gpu++)
		print_processes(gpu);
	puts(rule);
}

/* Gives how many there are. `id` may be NULL. */
static unsigned read_gpus(const char *id, struct gpu **gpus)
{
	unsigned present, count = 0;
	if (!(nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW)))
		FAIL(NO_LIBRARY, "%s", dlerror());
	NVML(nvmlInitWithFlags, 0, 0, 0);
	NVML(nvmlDeviceGetCount_v2, &present, 0, 0);
	*gpus = calloc(present, sizeof **gpus);
	for (unsigned index = 0; *gpus && index < present; index++) {
		struct gpu *gpu = *gpus + count;
		read_gpu(index, gpu);
		count += !id || !strcmp(id, gpu->values[INDEX]) || !strcmp(id, gpu->values[UUID]);
	}
	if (!count)
		FAIL(NO_SUCH_GPU, "no devices were found");
	return count;
}

int main(int count, char **arguments)
{
	static const struct option options[] = {
		{"query-gpu", required_argument, NULL, 'q'},
		{"format", required_argument, NULL, 'f'},
		{"id", required_argument, NULL, 'i'},
		{"list-gpus", no_argument, NULL, 'L'},
		{0},
	};
	char *query = NULL, *format = "", *id = NULL;
	bool list = false, unknown = false;
	for (int option; (option = getopt_long(count, arguments, "i:L", options, NULL)) != -1;) {
		query = option == 'q' ? optarg : query;
		format = option == 'f' ? optarg : format;
		id = option == 'i' ? optarg : id;
		list |= option == 'L';
		unknown |= option == '?';
	}
	if (unknown || optind < count)
		FAIL(BAD_ARGUMENT, "only -L, -i, --query-gpu and --format are simulated");
	struct gpu *gpus;
	unsigned found = read_gpus(id, &gpus);
	if (query)
		print_csv(gpus, found, query, format);
	else if (!list)
		print_table(gpus, found);
	else
		for (struct gpu *gpu = gpus; gpu < gpus + found; gpu++)
			printf("GPU %s: %s (UUID: %s)\n", gpu->values[INDEX], gpu->values[NAME], gpu->values[UUID]);
	free(gpus);
	return 0;
}
