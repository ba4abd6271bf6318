// Greedy non-maximum suppression on a grid of patches.
#include <vector>

#include "common/parallel.h"
#include "ohem/axis.h"
#include "ohem/rank.h"

namespace fastdenoise::ohem {
namespace {

constexpr int64_t kPatchesPerThread = 1 << 9;

// Pairs of an inverted key and an index sort hardest first, with ties to the lower index.
template <class R>
using Ranked = std::pair<Key<R>, int64_t>;

// Calls visit(index, its length, the length that it shares with patch `own`) on each patch within `radius` of `own`.
template <class Visit>
void for_each_neighbor(const Axis& axis, int64_t own, int64_t radius, Visit&& visit) {
  for (int64_t i = std::max<int64_t>(own - radius, 0); i <= std::min(own + radius, axis.count - 1); ++i) {
    visit(i, axis.get_length(i), axis.end(std::min(own, i)) - axis.begin(std::max(own, i)));
  }
}

template <class R>
void suppress_image(const R* scores, R* valid, const SuppressionArguments& arguments, Ranked<R>* order) {
  const Axis depth(arguments.axes[0]), down(arguments.axes[1]), across(arguments.axes[2]);
  const int64_t patches = depth.count * down.count * across.count;
  const double iou = arguments.iou;
  for (int64_t i = 0; i < patches; ++i) order[i] = {~key_of(scores[i]), i};
  std::sort(order, order + patches);
  for (int64_t position = 0; position < patches; ++position) {
    const int64_t patch = order[position].second;
    if (valid[patch] == 0) continue;
    const Division line = divide(patch, across.count), sheet = divide(line.quotient, down.count);
    const int64_t layer = sheet.quotient, row = sheet.remainder, column = line.remainder;
    const int64_t volume = depth.get_length(layer) * down.get_length(row) * across.get_length(column);
    for_each_neighbor(depth, layer, arguments.radii[0], [&](int64_t k, int64_t thickness, int64_t shared_thickness) {
      for_each_neighbor(down, row, arguments.radii[1], [&](int64_t i, int64_t height, int64_t shared_height) {
        for_each_neighbor(across, column, arguments.radii[2], [&](int64_t j, int64_t width, int64_t shared_width) {
          const int64_t other = (k * down.count + i) * across.count + j;
          const int64_t shared = shared_thickness * shared_height * shared_width;
          const int64_t either = volume + thickness * height * width - shared;
          // A harder survivor this close would have suppressed `patch`, so `other` is the easier one.
          const bool close = other != patch && double(shared) / double(either) > iou;
          if (close && scores[other] == scores[other]) valid[other] = 0;
        });
      });
    });
  }
}

}  // namespace

void suppress_overlaps(const SuppressionArguments& arguments) {
  const int64_t images = arguments.image_count;
  int64_t patches = 1;
  for (const AxisSpec& axis : arguments.axes) patches *= axis.patch_count;
  dispatch_real(arguments.dtype, [&]<class R>() {
    std::vector<Ranked<R>> order(images * patches);
    parallel_for(threads_for(arguments.thread_count, images * patches, kPatchesPerThread), images,
                 [&](int64_t first, int64_t last) {
                   for (int64_t start = first * patches; start < last * patches; start += patches) {
                     suppress_image(static_cast<const R*>(arguments.scores) + start,
                                    static_cast<R*>(arguments.validity) + start, arguments, order.data() + start);
                   }
                 });
  });
}

}  // namespace fastdenoise::ohem
