// Philox4x32-10 (Salmon et al. 2011), and which counter feeds what.
//
// A counter is (index low, index high, stream, draw). In most streams the index is site / 4 and the
// site takes word site % 4. In kRowStream it is the sensor row, and in a retry it is the site itself.
#pragma once

#include "noise/core/lanes.h"

namespace fastdenoise::noise {

enum Stream : uint32_t {
  kMainStream,  // normals, Tukey-lambda noise, or which pixels are corrupted
  kProposalStream,
  kAcceptanceStream,
  kQuantizationStream,
  kRowStream,
  kFirstRetryStream,
  kFirstColorStream = 1,  // impulse noise, which uses no other: one stream for each channel
};

template <class L>
struct Block {
  typename L::Wide words[4];
};

template <class L, class Index>
FD_CORE Block<L> make_counter(Index index, uint32_t stream, uint32_t draw) {
  using Wide = typename L::Wide;
  return {{Wide(index), Wide(index >> 32), Wide{} + stream, Wide{} + draw}};
}

// Replaces counters with random words. Several at once hide the latency of the multiplications.
template <class L, int Count>
FD_CORE void philox(Block<L> (&blocks)[Count], uint64_t key) {
  uint32_t key_low = uint32_t(key), key_high = uint32_t(key >> 32);
  FD_UNROLL
  for (int round = 0; round < 10; ++round) {
    FD_UNROLL
    for (int i = 0; i < Count; ++i) {
      const auto& words = blocks[i].words;
      const auto first = L::multiply(words[0], 0xD2511F53u), second = L::multiply(words[2], 0xCD9E8D57u);
      blocks[i] = {{second.high ^ (words[1] ^ key_low), second.low, first.high ^ (words[3] ^ key_high), first.low}};
    }
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
}

}  // namespace fastdenoise::noise
