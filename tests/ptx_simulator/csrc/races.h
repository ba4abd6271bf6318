// Detects data races between warps in global memory.
#pragma once

#include <cstdint>
#include <vector>

constexpr uint64_t kMaxRaceCheckedBytes = 1 << 22;

struct Accessor {
  uint32_t block = 0, barrier_epoch : 24 = 0, warp : 8 = 0;  // block 0 is no accessor
  bool operator==(const Accessor&) const = default;
};
struct ByteHistory {
  Accessor reader, writer;
};
using AccessHistory = std::vector<ByteHistory>;

// Two warps of a block are ordered by a barrier. Two blocks are ordered if the first access precedes a release in its
// block, and the second follows an acquire in its own. The addresses of the release and the acquire are not compared.
class RaceDetector {
 public:
  void check_read(ByteHistory* history, int size, Accessor current) const;
  void check_write(ByteHistory* history, int size, Accessor current, const uint8_t* old_value,
                   const uint8_t* new_value) const;
  void record_synchronization(Accessor current, bool acquires, bool releases);

 private:
  bool is_ordered(Accessor earlier, Accessor current) const;

  std::vector<std::vector<Accessor>> releases_;  // of each block
  std::vector<Accessor> acquires_;               // of the last block that made any
};
