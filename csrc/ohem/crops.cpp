// Cuts the kept patches, with their margins, out of the source, the target and the mask.
#include <cstring>
#include <vector>

#include "common/parallel.h"
#include "ohem/axis.h"

namespace fastdenoise::ohem {
namespace {

constexpr int64_t kValuesPerThread = 1 << 15;

// Where a crop lies along one axis, and which of its lines belong to its patch.
struct Span {
  int64_t origin, length, patch_begin, patch_end;

  Span(const CropAxis& crops, int64_t index) : length(crops.crop_size) {
    const Axis axis(crops.patches);
    origin = std::clamp<int64_t>(axis.begin(index) - crops.margin, 0, axis.size - length) / crops.scale * crops.scale;
    patch_begin = axis.begin(index) - origin, patch_end = axis.end(index) - origin;
  }

  bool is_in_patch(int64_t line) const { return line >= patch_begin && line < patch_end; }
};

struct Crop {
  int64_t image;
  std::array<Span, 3> spans;
  bool is_spare;
};

template <int Bytes>
void copy_items(char* target, int64_t target_step, const char* source, int64_t source_step, int64_t count) {
  if (target_step == 1 && source_step == 1) return void(std::memcpy(target, source, count * Bytes));
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(target + i * target_step * Bytes, source + i * source_step * Bytes, Bytes);
  }
}

template <int Bytes>
void copy_crop_items(const CropOperand& operand, int64_t index, const Crop& crop) {
  const auto [image, channel, slice, row, column] = operand.image_strides;
  const auto [to_crop, to_channel, to_slice, to_row, to_column] = operand.crop_strides;
  const auto& [depth, down, across] = crop.spans;
  const int64_t channels = operand.channel_count;
  const char* source =
      operand.images + (crop.image * image + depth.origin * slice + down.origin * row + across.origin * column) * Bytes;
  char* target = operand.crops + index * to_crop * Bytes;
  // The channels of a whole row are one run where both sides interleave them.
  const bool is_run = to_column == channels && to_channel == 1 && column == channels && channel == 1;
  for (int64_t c = 0; c < (is_run ? 1 : channels); ++c) {
    for (int64_t z = 0; z < depth.length; ++z) {
      for (int64_t y = 0; y < down.length; ++y) {
        copy_items<Bytes>(target + (c * to_channel + z * to_slice + y * to_row) * Bytes, is_run ? 1 : to_column,
                          source + (c * channel + z * slice + y * row) * Bytes, is_run ? 1 : column,
                          across.length * (is_run ? channels : 1));
      }
    }
  }
}

void copy_crop(const CropOperand& operand, int64_t index, const Crop& crop) {
  switch (operand.item_size) {
    case 1: return copy_crop_items<1>(operand, index, crop);
    case 2: return copy_crop_items<2>(operand, index, crop);
    case 4: return copy_crop_items<4>(operand, index, crop);
    case 8: return copy_crop_items<8>(operand, index, crop);
    default: return copy_crop_items<16>(operand, index, crop);
  }
}

// `mask.crops` holds the crop of the caller's mask, if there is one. This leaves only the patch's part of it.
void mark_patch(const CropOperand& mask, int64_t index, const Crop& crop) {
  const auto& [depth, down, across] = crop.spans;
  const int64_t item_size = mask.item_size, width = across.length * item_size;
  const int64_t left = across.patch_begin * item_size, right = across.patch_end * item_size;
  char* line = mask.crops + index * mask.crop_strides[0] * item_size;
  char* outside = line;  // where the bytes outside the patch began
  for (int64_t c = 0; c < mask.channel_count; ++c) {
    for (int64_t z = 0; z < depth.length; ++z) {
      for (int64_t y = 0; y < down.length; ++y, line += width) {
        if (crop.is_spare || !depth.is_in_patch(z) || !down.is_in_patch(y)) continue;
        std::fill(outside, line + left, 0);
        outside = line + right;
        if (!mask.images) std::fill(line + left, outside, 1);
      }
    }
  }
  std::fill(outside, line, 0);
}

}  // namespace

void extract_crops(const CropArguments& arguments) {
  const CropAxis &depth = arguments.axes[0], &down = arguments.axes[1], &across = arguments.axes[2];
  const int64_t layer_count = depth.patches.patch_count, row_count = down.patches.patch_count;
  const int64_t column_count = across.patches.patch_count;
  const int64_t count = arguments.crop_count;
  const CropOperand& mask = arguments.mask;
  const std::array operands{&arguments.source, &arguments.target, &mask};
  std::vector<int64_t> patches;
  patches.reserve(count);
  for (int64_t patch = 0; patch < arguments.image_count * layer_count * row_count * column_count; ++patch) {
    if (arguments.kept[patch]) patches.push_back(patch);
  }
  for (const CropOperand* operand : operands) {
    advise_huge_pages(operand->crops, count * operand->crop_strides[0] * operand->item_size);
  }
  const int64_t crop_size = std::max(arguments.source.crop_strides[0], arguments.target.crop_strides[0]);
  const int threads = threads_for(arguments.thread_count, count * crop_size, kValuesPerThread);
  parallel_for(threads, count, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      const bool is_spare = index >= std::ssize(patches);
      const auto [row_index, column] = divide(is_spare ? 0 : patches[index], column_count);
      const auto [layer_index, row] = divide(row_index, row_count);
      const auto [image, layer] = divide(layer_index, layer_count);
      const Crop crop{image, {Span(depth, layer), Span(down, row), Span(across, column)}, is_spare};
      Crop source_crop = crop;
      for (int axis = 0; axis < 3; ++axis) {
        source_crop.spans[axis].origin /= arguments.axes[axis].scale;
        source_crop.spans[axis].length /= arguments.axes[axis].scale;
      }
      copy_crop(arguments.source, index, source_crop);
      copy_crop(arguments.target, index, crop);
      if (mask.images) copy_crop(mask, index, crop);
      mark_patch(mask, index, crop);
      int64_t* origin = arguments.origins + (1 + arguments.spatial_rank) * index;
      *origin++ = image;
      for (int axis = 3 - arguments.spatial_rank; axis < 3; ++axis) *origin++ = crop.spans[axis].origin;
    }
  });
}

}  // namespace fastdenoise::ohem
