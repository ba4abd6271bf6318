// Greedy suppression of boxes. It stops at an image's last kept box, so most boxes are never ordered or compared.
#include <span>
#include <vector>

#include "common/parallel.h"
#include "common/simd.h"
#include "ohem/kernels.h"
#include "ohem/rank.h"

namespace fastdenoise::ohem {
namespace {

constexpr int64_t kRegionsPerThread = 1 << 11;

template <class R>
struct Region {
  int64_t image, index;
  Key<R> key;

  // Whether this one is easier.
  bool operator<(const Region& other) const { return key != other.key ? key < other.key : index > other.index; }
};

template <class V>
struct Box {
  V left, top, right, bottom, area;
};

// A box that is not finite becomes an empty one, which overlaps nothing.
template <class R>
Box<R> load_box(const R* corners) {
  const bool is_finite = std::all_of(corners, corners + 4, [](R value) { return value - value == 0; });
  if (!is_finite) return {};
  return {corners[0], corners[1], corners[2], corners[3], (corners[2] - corners[0]) * (corners[3] - corners[1])};
}

// The kept boxes of one image, a vector of them at a time. Spare lanes hold empty boxes.
template <class R>
class Survivors {
 public:
  int64_t size() const { return size_; }
  void clear() { blocks_.clear(), size_ = 0; }

  void add(const Box<R>& box) {
    const int lane = size_++ % simd::kLanes<R>;
    Box<V>& block = lane ? blocks_.back() : blocks_.emplace_back();
    block.left[lane] = box.left, block.top[lane] = box.top, block.right[lane] = box.right;
    block.bottom[lane] = box.bottom, block.area[lane] = box.area;
  }

  // The arithmetic is torchvision's, so that an IoU at the threshold falls the same way.
  bool overlaps(const Box<R>& box, R iou) const {
    for (const Box<V>& block : blocks_) {
      const V width = compute_shared_length(block.left, block.right, box.left, box.right);
      const V shared = width * compute_shared_length(block.top, block.bottom, box.top, box.bottom);
      if (simd::sum(shared / (block.area + box.area - shared) > iou) != 0) return true;
    }
    return false;
  }

 private:
  using V = simd::Vec<R>;

  static FD_INLINE V compute_shared_length(V begins, V ends, R begin, R end) {
    const V length = (ends < end ? ends : simd::broadcast(end)) - (begins > begin ? begins : simd::broadcast(begin));
    return length > 0 ? length : V{};
  }

  std::vector<Box<V>> blocks_;
  int64_t size_ = 0;
};

template <class R>
void select_in_image(std::span<Region<R>> regions, const RegionArguments& arguments, Survivors<R>& survivors) {
  survivors.clear();
  std::make_heap(regions.begin(), regions.end());
  for (auto end = regions.end(); end != regions.begin() && survivors.size() < arguments.max_kept; --end) {
    const int64_t index = regions.front().index;
    std::pop_heap(regions.begin(), end);
    const Box<R> box = load_box(static_cast<const R*>(arguments.boxes) + 4 * index);
    if (arguments.iou <= 1 && survivors.overlaps(box, R(arguments.iou))) continue;
    survivors.add(box);
    arguments.kept[index] = true;
  }
}

}  // namespace

void select_regions(const RegionArguments& arguments) {
  const int64_t count = arguments.region_count;
  std::fill_n(arguments.kept, count, false);
  dispatch_real(arguments.dtype, [&]<class R>() {
    std::vector<Region<R>> regions(count);
    for (int64_t i = 0; i < count; ++i) {
      regions[i] = {arguments.image_indices[i], i, key_of(static_cast<const R*>(arguments.losses)[i])};
    }
    const auto by_image = [](const Region<R>& a, const Region<R>& b) { return a.image < b.image; };
    if (!std::is_sorted(regions.begin(), regions.end(), by_image)) std::sort(regions.begin(), regions.end(), by_image);
    std::vector<std::span<Region<R>>> images;
    for (auto first = regions.begin(); first != regions.end(); first += images.back().size()) {
      images.emplace_back(first, std::upper_bound(first, regions.end(), *first, by_image));
    }
    const int threads = threads_for(arguments.thread_count, count, kRegionsPerThread);
    parallel_for(threads, std::ssize(images), [&](int64_t first, int64_t last) {
      Survivors<R> survivors;
      for (int64_t image = first; image < last; ++image) select_in_image(images[image], arguments, survivors);
    });
  });
}

}  // namespace fastdenoise::ohem
