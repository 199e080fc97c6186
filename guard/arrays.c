/* CUDA arrays. The driver does not say what one takes, so its size is worked out from its shape. */
#include "claim.h"
#include "driver.h"
#include "sizes.h"

/* An array is stored in tiles of 64 bytes by 8 rows, and up to 16 of them are stacked into a block. */
enum { TILE_BYTES = 64, TILE_ROWS = 8, BLOCK_ROWS = 128, MOST_LEVELS = 64 };

static uint64_t bits_per_element(CUarray_format format, unsigned channels)
{
	switch ((unsigned)format) {
	case CU_AD_FORMAT_UNSIGNED_INT16:
	case CU_AD_FORMAT_SIGNED_INT16:
	case CU_AD_FORMAT_HALF:
	case CU_AD_FORMAT_UNORM_INT16X1 ... CU_AD_FORMAT_UNORM_INT16X4:
	case CU_AD_FORMAT_SNORM_INT16X1 ... CU_AD_FORMAT_SNORM_INT16X4:
		return 16ull * channels;
	case CU_AD_FORMAT_UNSIGNED_INT32:
	case CU_AD_FORMAT_SIGNED_INT32:
	case CU_AD_FORMAT_FLOAT:
		return 32ull * channels;
	case CU_AD_FORMAT_BC1_UNORM ... CU_AD_FORMAT_BC1_UNORM_SRGB:
	case CU_AD_FORMAT_BC4_UNORM ... CU_AD_FORMAT_BC4_SNORM:
		return 4;
	case CU_AD_FORMAT_BC2_UNORM ... CU_AD_FORMAT_BC3_UNORM_SRGB:
	case CU_AD_FORMAT_BC5_UNORM ... CU_AD_FORMAT_BC7_UNORM_SRGB:
		return 8;
	case CU_AD_FORMAT_NV12:
		return 12;
	case CU_AD_FORMAT_NV16:
	case CU_AD_FORMAT_YUY2:
		return 16;
	case CU_AD_FORMAT_P010:
	case CU_AD_FORMAT_P016:
		return 24;
	case CU_AD_FORMAT_P210 ... CU_AD_FORMAT_P216:
	case CU_AD_FORMAT_Y210 ... CU_AD_FORMAT_Y216:
	case CU_AD_FORMAT_Y410:
	case CU_AD_FORMAT_UNORM_INT_101010_2:
		return 32;
	case CU_AD_FORMAT_Y444_PLANAR10:
	case CU_AD_FORMAT_YUV444_16bit_SemiPlanar:
		return 48;
	case CU_AD_FORMAT_Y416:
		return 64;
	default: /* the formats of a byte per channel, and any that are newer than this list */
		return 8ull * channels;
	}
}

static uint64_t at_level(uint64_t extent, unsigned level)
{
	return extent >> level ? extent >> level : 1;
}

static uint64_t stored_rows(uint64_t rows)
{
	uint64_t block = TILE_ROWS;
	while (block < rows && block < BLOCK_ROWS)
		block *= 2;
	return round_up(rows, block);
}

static uint64_t array_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
	/* These have no memory until some from cuMemCreate is mapped into them. */
	if (!shape || shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
		return 0;
	bool layered = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
	uint64_t bits = bits_per_element(shape->Format, shape->NumChannels), bytes = 0;
	for (unsigned level = 0; level < MOST_LEVELS; level++) {
		uint64_t width = at_level(shape->Width, level), height = at_level(shape->Height, level);
		uint64_t depth = at_level(shape->Depth, layered ? 0 : level);
		uint64_t row = round_up(times(width, bits) / 8, TILE_BYTES);
		bytes = plus(bytes, times(times(row, stored_rows(height)), depth));
		/* The driver makes at least one level, and none beyond that of a single element. */
		if (level + 1 >= levels || (width == 1 && height == 1 && (layered || depth == 1)))
			break;
	}
	return footprint(bytes);
}

CUresult array_create(cuArrayCreate_v2_fn *real, CUarray *array, const CUDA_ARRAY_DESCRIPTOR *flat)
{
	if (!flat)
		return real(array, flat);
	CUDA_ARRAY3D_DESCRIPTOR shape = {flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0};
	struct claim claim;
	if (!claim_in_context(&claim, array_bytes(&shape, 1)))
		return CUDA_ERROR_OUT_OF_MEMORY;
	CUresult result = real(array, flat);
	return claim_close(&claim, result, ARRAYS, result ? 0 : (uintptr_t)*array);
}

CUresult array_create_3d(cuArray3DCreate_v2_fn *real, CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape)
{
	struct claim claim;
	if (!claim_in_context(&claim, array_bytes(shape, 1)))
		return CUDA_ERROR_OUT_OF_MEMORY;
	CUresult result = real(array, shape);
	return claim_close(&claim, result, ARRAYS, result ? 0 : (uintptr_t)*array);
}

CUresult mipmap_create(cuMipmappedArrayCreate_fn *real, CUmipmappedArray *array,
		       const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
	struct claim claim;
	if (!claim_in_context(&claim, array_bytes(shape, levels)))
		return CUDA_ERROR_OUT_OF_MEMORY;
	CUresult result = real(array, shape, levels);
	return claim_close(&claim, result, ARRAYS, result ? 0 : (uintptr_t)*array);
}

static CUresult destroyed(CUresult result, const void *array, uint64_t mark)
{
	if (result == CUDA_SUCCESS)
		records_drop(ARRAYS, (uintptr_t)array, mark);
	return result;
}

CUresult array_destroy(cuArrayDestroy_fn *real, CUarray array)
{
	uint64_t mark = records_mark();
	return destroyed(real(array), array, mark);
}

CUresult mipmap_destroy(cuMipmappedArrayDestroy_fn *real, CUmipmappedArray array)
{
	uint64_t mark = records_mark();
	return destroyed(real(array), array, mark);
}
