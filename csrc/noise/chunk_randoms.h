// Fills buffers with the random numbers of one chunk in one draw. Long chains of dependent arithmetic are
// cut into several loops, so that the processor can overlap the vectors of each.
#pragma once

#include <span>

#include "noise/chunk.h"
#include "noise/core/philox.h"
#include "noise/core/poisson.h"
#include "noise/simd_lanes.h"

namespace fastdenoise::noise {

// Philox does not depend on the type of the arithmetic.
using PhiloxLanes = SimdLanes<float>;
using Wide = PhiloxLanes::Wide;
constexpr int kCountersPerVector = simd::kLanes<uint64_t>;
constexpr int kVectorsInFlight = 4;
constexpr int kCountersInFlight = kVectorsInFlight * kCountersPerVector;

struct Generator {
  uint64_t key;
  uint32_t draw;

  // Writes the words of `count` consecutive sites, and some more.
  __attribute__((noinline)) void fill(uint32_t stream, int64_t first_site, int count, uint32_t* words) const {
    const int skipped = first_site % 4;
    for_each_block(stream, first_site / 4, count + skipped, [=](int done, const auto& w) FD_INLINE_LAMBDA {
      store_interleaved(words + done, join(w[0], w[1]), join(w[2], w[3]));
    });
    if (skipped) std::memmove(words, words + skipped, count * sizeof *words);
  }

  // The same from the start of a quad, with the even sites' words apart from the odd ones'.
  template <class S>
  __attribute__((noinline)) void fill_apart(int64_t first_quad, int count, const Prefetcher prefetcher, uint32_t* even,
                                            uint32_t* odd) const {
    for_each_block(kMainStream, first_quad, count, [=](int done, const auto& w) FD_INLINE_LAMBDA {
      const Wide evens = join(w[0], w[2]), odds = join(w[1], w[3]);
      std::memcpy(even + done / 2, &evens, sizeof evens);
      std::memcpy(odd + done / 2, &odds, sizeof odds);
      prefetcher.fetch(0, done * sizeof(S), 4 * kCountersPerVector * sizeof(S));
    });
  }

  // Writes the first two words of each index's own counter. Pads `indices` to whole vectors.
  __attribute__((noinline)) void fill_pairs(uint32_t stream, uint64_t* indices, int count, uint32_t* first,
                                            uint32_t* second) const {
    using Words = PhiloxLanes::Word;
    std::fill_n(indices + count, 2 * kCountersPerVector, 0);
    const Generator self = *this;
    for (int done = 0; done < count; done += 2 * kCountersPerVector) {
      Block<PhiloxLanes> blocks[2];
      for (int i = 0; i < 2; ++i) {
        Wide index;
        std::memcpy(&index, indices + done + i * kCountersPerVector, sizeof index);
        blocks[i] = make_counter<PhiloxLanes>(index, stream, self.draw);
      }
      philox(blocks, self.key);
      for (int word = 0; word < 2; ++word) {
        const Words packed = simd::deinterleave<0>(Words(blocks[0].words[word]), Words(blocks[1].words[word]));
        std::memcpy((word ? second : first) + done, &packed, sizeof packed);
      }
    }
  }

 private:
  // Calls store(words so far, block) until it has had `count` words.
  template <class Store>
  FD_INLINE void for_each_block(uint32_t stream, int64_t first_quad, int count, Store store) const {
    Wide index;
    for (int lane = 0; lane < kCountersPerVector; ++lane) index[lane] = first_quad + lane;
    const Generator self = *this;  // the stores could alias it
    for (int done = 0; done < count; done += 4 * kCountersInFlight) {
      Block<PhiloxLanes> blocks[kVectorsInFlight];
      for (auto& block : blocks) {
        block = make_counter<PhiloxLanes>(index, stream, self.draw);
        index += kCountersPerVector;
      }
      philox(blocks, self.key);
      FD_UNROLL
      for (int i = 0; i < kVectorsInFlight; ++i) store(done + 4 * kCountersPerVector * i, blocks[i].words);
    }
  }

  static FD_INLINE Wide join(Wide low, Wide high) { return (low & 0xffffffffu) | high << 32; }
};

// These three serve models whose sites are the logical elements.

// Returns the first element's normal, which is in `buffer`.
template <class S>
const S* fill_normals(Generator generator, Chunk chunk, const Prefetcher prefetcher, S* buffer) {
  using L = SimdLanes<S>;
  const int skipped = chunk.begin % 4, count = chunk.count + (skipped ? skipped + L::kWidth : 0);
  Buffer<uint32_t> radii, angles;
  Buffer<S> squares;
  generator.fill_apart<S>(chunk.begin / 4, count, prefetcher, radii, angles);
  for (int i = 0; 2 * i < count; i += L::kWidth) {
    simd::store(squares + i, squared_radius<L>(L::load_words(radii + i)));
    prefetcher.fetch(1, 2 * i * sizeof(S), 2 * simd::kBytes);
  }
  for (int i = 0; 2 * i < count; i += L::kWidth) {
    const auto pair = normal_pair<L>(simd::load(squares + i), L::load_words(radii + i), L::load_words(angles + i));
    store_interleaved(buffer + 2 * i, pair.first, pair.second);
    prefetcher.fetch(2, 2 * i * sizeof(S), 2 * simd::kBytes);
  }
  return buffer + skipped;
}

template <class S>
void fill_row_normals(Generator generator, const Walk& rows, Chunk chunk, S* normals) {
  using L = SimdLanes<S>;
  Buffer<uint64_t> indices;
  Buffer<uint32_t> first, second;
  Buffer<int> starts;
  Buffer<S> values;
  int count = 0;
  rows.for_each_run(chunk, [&](int position, int64_t row, int) {
    starts[count] = position;
    indices[count++] = row;
  });
  starts[count] = chunk.count + L::kWidth;
  generator.fill_pairs(kRowStream, indices, count, first, second);
  for (int i = 0; i < count; i += L::kWidth) {
    simd::store(values + i, normal_pair<L>(L::load_words(first + i), L::load_words(second + i)).first);
  }
  for (int i = 0; i < count; ++i) std::fill(normals + starts[i], normals + starts[i + 1], values[i]);
}

// One bit for each position of a chunk.
class PositionSet {
 public:
  void add(int position, unsigned bits) { words_[position / 64] |= uint64_t{bits} << position % 64; }

  // Lists those below `count` and returns how many they are.
  int list(int count, int* positions) {
    words_[count / 64] &= (uint64_t{1} << count % 64) - 1;
    int found = 0;
    for (int i = 0; i < count; i += 64) {
      for (uint64_t bits = words_[i / 64]; bits; bits &= bits - 1) positions[found++] = i + std::countr_zero(bits);
    }
    return found;
  }

 private:
  uint64_t words_[kChunk / 64 + 1] = {};
};

// For small rates. Adds the positions of the attempts that failed to `rejected`.
template <class S>
__attribute__((noinline)) void invert_all(const S* rates, const uint32_t* first, const uint32_t* second, int count,
                                          S* counts, PositionSet& rejected) {
  using L = SimdLanes<S>;
  for (int i = 0; i < count; i += L::kWidth) {
    const auto rate = simd::load(rates + i);
    const auto attempt = attempt_by_inversion<L>(rate, L::load_words(first + i), L::load_words(second + i));
    simd::store(counts + i, attempt.count);
    rejected.add(i, L::bits(~attempt.accepted));
  }
}

// The same for the listed positions, which are packed together first.
template <class S>
void invert_some(const S* rates, const uint32_t* first, const uint32_t* second, std::span<const int> positions,
                 S* counts, PositionSet& rejected) {
  const int count = int(positions.size());
  Buffer<S> packed_rates, packed_counts;
  Buffer<uint32_t> packed_first, packed_second;
  for (int i = 0; i < count; ++i) {
    const int position = positions[i];
    packed_rates[i] = rates[position], packed_first[i] = first[position], packed_second[i] = second[position];
  }
  for (int i = count; i < count + simd::kLanes<S>; ++i) packed_rates[i] = packed_first[i] = packed_second[i] = 0;
  PositionSet packed_rejected;
  invert_all<S>(packed_rates, packed_first, packed_second, count, packed_counts, packed_rejected);
  for (int i = 0; i < count; ++i) counts[positions[i]] = packed_counts[i];
  Buffer<int> failed;
  for (const int i : std::span(failed.values, packed_rejected.list(count, failed))) rejected.add(positions[i], 1);
}

// Makes one attempt for each rate, lists the positions of those that failed and returns how many did.
template <class S>
__attribute__((noinline)) int attempt_all(const S* rates, const uint32_t* first, const uint32_t* second,
                                          int count, S* counts, int* failed) {
  using L = SimdLanes<S>;
  constexpr S boundary = kRejectionFromRate;
  PositionSet small, rejected;
  int large[kChunk / L::kWidth + 1], large_count = 0;  // the vectors that have a large rate
  for (int i = 0; i < count; i += L::kWidth) {
    small.add(i, L::bits(simd::load(rates + i) < boundary));
    large[large_count] = i;
    large_count += L::any(simd::load(rates + i) >= boundary);
  }
  if (large_count == 0) {
    invert_all(rates, first, second, count, counts, rejected);
    return rejected.list(count, failed);
  }
  Buffer<S> excesses, heights;
  for (const int i : std::span(large, large_count)) {
    const auto rate = at_least<L>(simd::load(rates + i), boundary);
    const auto proposal = propose<L>(rate, L::load_words(first + i), L::load_words(second + i));
    simd::store(counts + i, proposal.count);
    simd::store(excesses + i, proposal.excess);
    simd::store(heights + i, proposal.height);
  }
  for (const int i : std::span(large, large_count)) {
    const auto rate = simd::load(rates + i);
    const Proposal<L> proposal{simd::load(counts + i), simd::load(excesses + i), simd::load(heights + i)};
    rejected.add(i, L::bits(~is_accepted<L>(at_least<L>(rate, boundary), proposal) & (rate >= boundary)));
  }
  Buffer<int> listed;
  if (const int found = small.list(count, listed)) {
    invert_some(rates, first, second, std::span(listed.values, found), counts, rejected);
  }
  return rejected.list(count, failed);
}

// Rejected elements are packed together before they try again, so that retries fill whole vectors too.
template <class S>
void fill_counts(Generator generator, Chunk chunk, const S* rates, S* counts) {
  Buffer<uint32_t> first, second;
  Buffer<int> pending, failed;
  generator.fill(kProposalStream, chunk.begin, chunk.count, first);
  generator.fill(kAcceptanceStream, chunk.begin, chunk.count, second);
  int remaining = attempt_all<S>(rates, first, second, chunk.count, counts, pending);

  Buffer<uint64_t> sites;
  Buffer<S> packed_rates, packed_counts;
  for (int retry = 0; remaining && retry < kMaxRetries; ++retry) {
    for (int i = 0; i < remaining; ++i) {
      sites[i] = chunk.begin + pending[i];
      packed_rates[i] = rates[pending[i]];
    }
    std::fill_n(packed_rates + remaining, simd::kLanes<S>, packed_rates[0]);
    generator.fill_pairs(kFirstRetryStream + retry, sites, remaining, first, second);
    const int failures = attempt_all<S>(packed_rates, first, second, remaining, packed_counts, failed);
    for (int i = 0; i < remaining; ++i) counts[pending[i]] = packed_counts[i];
    for (int i = 0; i < failures; ++i) pending[i] = pending[failed[i]];
    remaining = failures;
  }
}

}  // namespace fastdenoise::noise
