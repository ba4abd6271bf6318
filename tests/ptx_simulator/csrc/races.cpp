#include "races.h"

#include <algorithm>
#include <stdexcept>

namespace {

constexpr uint32_t kSeveralBlocks = UINT32_MAX, kSeveralWarps = 255;

bool is_ordered_in_block(Accessor first, Accessor second) {
  return first.block == second.block && (first.barrier_epoch < second.barrier_epoch ||
                                         (first.barrier_epoch == second.barrier_epoch && first.warp == second.warp));
}

}  // namespace

bool RaceDetector::is_ordered(Accessor earlier, Accessor current) const {
  if (!earlier.block) return true;
  if (earlier.block == current.block) return is_ordered_in_block(earlier, current);
  if (std::ranges::none_of(acquires_, [&](Accessor acquire) { return is_ordered_in_block(acquire, current); }))
    return false;
  if (earlier.block == kSeveralBlocks) return true;
  return earlier.block < releases_.size() &&
         std::ranges::any_of(
             releases_[earlier.block], [&](Accessor release) { return is_ordered_in_block(earlier, release); });
}

void RaceDetector::record_synchronization(Accessor current, bool acquires, bool releases) {
  const auto append = [&](std::vector<Accessor>& events) {
    if (events.empty() || events.back() != current) events.push_back(current);
  };
  if (!acquires_.empty() && acquires_.back().block != current.block) acquires_.clear();
  releases_.resize(current.block + 1);
  if (acquires) append(acquires_);
  if (releases) append(releases_[current.block]);
}

void RaceDetector::check_read(ByteHistory* history, int size, Accessor current) const {
  for (int byte = 0; byte < size; ++byte) {
    auto& [reader, writer] = history[byte];
    if (!is_ordered(writer, current)) throw std::runtime_error("data race: read after another warp's write");
    if (is_ordered(reader, current)) reader = current;
    else if (reader.block != current.block) reader.block = kSeveralBlocks;
    else reader.warp = kSeveralWarps;
  }
}

void RaceDetector::check_write(ByteHistory* history, int size, Accessor current, const uint8_t* old_value,
                               const uint8_t* new_value) const {
  for (int byte = 0; byte < size; ++byte) {
    // Storing the value that is already there is harmless: Triton repeats stores in replicated layouts.
    if (new_value[byte] == old_value[byte]) continue;
    auto& [reader, writer] = history[byte];
    if (!is_ordered(reader, current)) throw std::runtime_error("data race: write after another warp's read");
    if (!is_ordered(writer, current)) throw std::runtime_error("data race: two warps write different values");
    writer = current;
  }
}
