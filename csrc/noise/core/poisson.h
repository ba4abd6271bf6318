// One attempt at a Poisson count, from two random words. A rejected attempt is repeated with new words.
#pragma once

#include "noise/core/continuous.h"

namespace fastdenoise::noise {

constexpr double kRejectionFromRate = 10;
constexpr int kMaxInvertedCount = 40;  // below that rate, larger counts have a probability under 2e-13
// Above it the noise is lost in the rounding of a double.
constexpr double kMaxRate = 0x1p110;
// At most 27% of attempts fail, so only a broken generator gets this far. Its last proposal stands.
constexpr int kMaxRetries = 64;

template <class L>
struct Attempt {
  RealOf<L> count;
  MaskOf<L> accepted;
};

// Takes the probabilities of 0, 1, 2, ... off a uniform number until it runs out.
//
// They are shrunk a little, so that rounding can never push the tail past 1; what is left over is
// rejected. The uniform's low bits stay apart, as the threshold, and resolve tails far below 2^-24.
template <class L>
FD_CORE Attempt<L> attempt_by_inversion(RealOf<L> rate, WordOf<L> coarse_word, WordOf<L> fine_word) {
  using S = ScalarOf<L>;
  constexpr int kStepsPerTest = 4;
  const auto threshold = uniform<L>(fine_word) * S(-0x1p-24);
  auto probability = L::exp(-rate) * S(1 - 0x1p-16);
  auto remainder = L::to_real(coarse_word >> 8) * S(0x1p-24) - probability;
  auto count = L::fill(0);
  FD_UNROLL_ON_CPU
  for (int done = 0; done < kMaxInvertedCount; done += kStepsPerTest) {
    if (!L::any(remainder > threshold)) break;
    probability = remainder > threshold ? probability : L::fill(0);  // or finished lanes turn subnormal
    FD_UNROLL
    for (int step = 1; step <= kStepsPerTest; ++step) {
      count += remainder > threshold ? L::fill(1) : L::fill(0);
      probability *= rate * L::reciprocal(done + step);
      remainder -= probability;
    }
  }
  return {count, remainder <= threshold};
}

// (atanh(v) - v) / v^3, in v^2, for |v| < 1/4.
struct AtanhSeries {
  static constexpr int kFloatTerms = 5, kDoubleTerms = 12;
  static constexpr double coefficient(int index) { return 1.0 / (2 * index + 3); }
};

// n (ln Gamma(n) - Stirling's formula), in 1/n^2. The last coefficient makes it exact at n = 1.
struct StirlingSeries {
  static constexpr int kFloatTerms = 4, kDoubleTerms = 4;
  static constexpr double coefficient(int index) {
    return index == 0 ? 1.0 / 12 : index == 1 ? -1.0 / 360 : index == 2 ? 1.0 / 1260 : -2.877395539e-4;
  }
};

// n ln(n / rate) - excess, where excess = n - rate, without the cancellation (Loader 2000).
template <class L>
FD_CORE RealOf<L> deviance(RealOf<L> n, RealOf<L> rate, RealOf<L> excess) {
  const auto v = L::divide(excess, n + rate);
  const auto square = v * v;
  const auto near = v * (excess + 2 * n * square * sum_series<L, AtanhSeries>(square));
  const auto is_far = square > ScalarOf<L>(0.0625);
  if (!L::any(is_far)) return near;
  return is_far ? n * L::log(L::divide(n, rate)) - excess : near;
}

template <class L>
struct Proposal {
  RealOf<L> count;   // can be negative
  RealOf<L> excess;  // count + 1 - rate, which keeps its precision when the count cannot
  RealOf<L> height;  // uniform below the hat, times rate * sqrt(2 pi)
};

// Transformed rejection (Hormann 1993), for rates from 10. It works with the distance from the rate, so
// float32 is enough at any rate. There is no squeeze: some lane would nearly always miss it.
template <class L>
FD_CORE Proposal<L> propose(RealOf<L> rate, WordOf<L> proposal_word, WordOf<L> acceptance_word) {
  using S = ScalarOf<L>;
  const auto b = S(0.931) + S(2.53) * L::sqrt(rate);
  const auto a = S(-0.059) + S(0.02483) * b;
  const auto tail = uniform<L>(proposal_word) * S(0.5);
  const auto spread = (L::divide(2 * a, tail) + b) * with_random_sign<L>(S(0.5) - tail, proposal_word);
  const auto whole = L::floor(rate), fraction = rate - whole;
  const auto offset = L::floor(spread + (fraction + S(0.43)));

  // The published hat dips below the distribution by up to 0.6% at small rates, so it is raised by 1%.
  constexpr double scale = 1.01 * 2.5066282746310002;
  const auto hat_area = S(scale * 1.1239) + L::divide(L::fill(S(scale * 1.1328)), b - S(3.4));
  const auto hat = L::divide(rate * tail * tail, a + b * tail * tail) * hat_area;
  return {whole + offset, offset + (1 - fraction), uniform<L>(acceptance_word) * hat};
}

// With n = count + 1, the probability is sqrt(n / 2 pi) / rate * exp(-deviance - stirling).
template <class L>
FD_CORE MaskOf<L> is_accepted(RealOf<L> rate, const Proposal<L>& proposal) {
  using S = ScalarOf<L>;
  const auto n = at_least<L>(proposal.count + 1, 1);
  const auto inverse = L::divide(L::fill(1), n);
  const auto stirling = inverse * sum_series<L, StirlingSeries>(inverse * inverse);
  const auto log_height = S(0.5) * L::log(proposal.height * inverse * proposal.height + S(1e-37));
  return (log_height <= -stirling - deviance<L>(n, rate, proposal.excess)) & (proposal.count >= 0);
}

// For a single lane. The rate must be in [0, kMaxRate].
template <class L>
FD_CORE Attempt<L> attempt_poisson(RealOf<L> rate, WordOf<L> first_word, WordOf<L> second_word) {
  if (L::any(rate < ScalarOf<L>(kRejectionFromRate))) return attempt_by_inversion<L>(rate, first_word, second_word);
  const auto proposal = propose<L>(rate, first_word, second_word);
  return {proposal.count, is_accepted<L>(rate, proposal)};
}

// 0 where there is no shot noise: the signal is not positive, or `shot` is 0 or invalid.
template <class L>
FD_CORE RealOf<L> poisson_rate(RealOf<L> x, RealOf<L> shot) {
  const auto rate = x / shot;
  return ((rate > 0) & (rate <= ScalarOf<L>(kMaxRate))) ? rate : L::fill(0);
}

}  // namespace fastdenoise::noise
