/* CUDA arrays, block-compressed or with channels of 1, 2 or 4 bytes. An array is its block's address. */
#include "driver.h"

enum { LAYERED = 1, CUBEMAP = 4, SPARSE = 0x40, DEFERRED_MAPPING = 0x80 };
enum { BC1 = 0x91, BC2 = 0x93, BC4 = 0x97, BC5 = 0x99, BC7_SRGB = 0x9e };

struct shape_2d {
	size_t width, height;
	int format;
	unsigned channels;
};

struct shape {
	size_t width, height, depth;
	int format;
	unsigned channels, flags;
};

static size_t at_level(size_t extent, unsigned level)
{
	return extent >> level ? extent >> level : 1;
}

static bool compressed(int format)
{
	return format >= BC1 && format <= BC7_SRGB;
}

static size_t plane_bytes(const struct shape *shape, size_t width, size_t height)
{
	static const size_t channel_bytes[] = {[1] = 1, 2, 4, [8] = 1, 2, 4, [0x10] = 2, [0x20] = 4};
	int format = shape->format;
	if (!compressed(format))
		return channel_bytes[format] * shape->channels * width * height;
	size_t block_bytes = format < BC2 || (format >= BC4 && format < BC5) ? 8 : 16;
	return block_bytes * ((width + 3) / 4) * ((height + 3) / 4);
}

static CUresult create(CUdeviceptr *array, const struct shape *shape, unsigned levels)
{
	if (!shape || !shape->width || shape->format < 0 || (shape->format > 0x20 && !compressed(shape->format)))
		return CUDA_ERROR_INVALID_VALUE;
	if (shape->flags & (SPARSE | DEFERRED_MAPPING))
		return allocate(array, 1);
	size_t bytes = 0;
	for (unsigned level = 0; level < levels; level++)
		bytes += plane_bytes(shape, at_level(shape->width, level), at_level(shape->height, level)) *
			 at_level(shape->depth, shape->flags & (LAYERED | CUBEMAP) ? 0 : level);
	return allocate(array, bytes);
}

API CUresult cuArrayCreate_v2(CUdeviceptr *array, const struct shape_2d *flat)
{
	ENTER();
	if (!flat)
		return CUDA_ERROR_INVALID_VALUE;
	return create(array, &(struct shape){flat->width, flat->height, 0, flat->format, flat->channels, 0}, 1);
}

API CUresult cuArray3DCreate_v2(CUdeviceptr *array, const struct shape *shape)
{
	ENTER();
	return create(array, shape, 1);
}

API CUresult cuMipmappedArrayCreate(CUdeviceptr *array, const struct shape *shape, unsigned levels)
{
	ENTER();
	return create(array, shape, levels);
}

API CUresult cuArrayDestroy(CUdeviceptr array)
{
	ENTER();
	return free_address(array, NULL);
}

API CUresult cuMipmappedArrayDestroy(CUdeviceptr array)
{
	ENTER();
	return free_address(array, NULL);
}
