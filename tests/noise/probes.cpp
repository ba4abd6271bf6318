// Parts of the sampling core on their own, for known-answer and worst-case tests.
#include "noise/chunk_randoms.h"

using namespace fastdenoise::noise;

// Writes the four words of one counter.
extern "C" void compute_philox_block(uint64_t key, uint64_t index, uint32_t stream, uint32_t draw, uint32_t* words) {
  Block<PhiloxLanes> blocks[] = {make_counter<PhiloxLanes>(Wide{} + index, stream, draw)};
  philox(blocks, key);
  for (int i = 0; i < 4; ++i) words[i] = uint32_t(blocks[0].words[i][0]);
}

// Writes two normals, a Tukey-lambda number, a Poisson proposal and whether it was accepted.
extern "C" void transform_words(uint32_t first, uint32_t second, float shape, float rate, float* results) {
  using L = SimdLanes<float>;
  const L::Word a = L::Word{} + first, b = L::Word{} + second;
  const auto pair = normal_pair<L>(a, b);
  const auto attempt = attempt_poisson<L>(L::fill(rate), a, b);
  results[0] = pair.first[0], results[1] = pair.second[0], results[2] = tukey_lambda<L>(a, L::fill(shape))[0];
  results[3] = attempt.count[0], results[4] = attempt.accepted[0] != 0;
}
