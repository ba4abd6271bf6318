// Exact top-k by radix selection: find the k-th key digit by digit, then mark everything above it.
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "common/parallel.h"
#include "ohem/kernels.h"
#include "ohem/rank.h"

namespace fastdenoise::ohem {
namespace {

constexpr int kDigitBits = 11;
constexpr int kDigits = 1 << kDigitBits;
constexpr int64_t kFewKeys = 128;  // below this, clearing a histogram costs more than comparing
constexpr int64_t kBlock = 4096;   // sums run over fixed blocks, whatever the thread count
constexpr int64_t kMinSampledSize = 8192, kMaxSampleCount = 2048;
constexpr int64_t kCandidatesPerThread = 1 << 14;

struct Rule {
  double ratio;
  int64_t min_kept;
  double threshold;

  int64_t count(int64_t valid, int64_t forced) const {
    return std::min(valid, std::max({int64_t(std::ceil(ratio * double(valid))), min_kept, forced}));
  }
};

// What one thread knows of its partition of a group.
struct Partition {
  int64_t valid, forced, contenders, above, between;
  std::array<int64_t, kDigits> histogram;
};

// Finds the k-th largest key by narrowing down the contenders of each partition, which it reorders.
template <class K>
class Search {
 public:
  Search(K* contenders, int64_t size, std::vector<Partition>::iterator partitions, int partition_count)
      : contenders_(contenders), size_(size), partitions_(partitions), partition_count_(partition_count) {}

  // Returns the key, and leaves in `k` how many of its ties are among the k largest.
  K find(const K* keys, int64_t& k) {
    const K* source = keys;
    int64_t remaining = size_;
    int shift = sizeof(K) * 8;
    if (size_ >= kMinSampledSize && narrow_by_sample(keys, k, remaining, shift)) source = contenders_;
    for (; shift > 0 && remaining > kFewKeys; source = contenders_) {
      shift = std::max(shift - kDigitBits, 0);
      const auto digit_of = [shift](K key) { return int(key >> shift) & (kDigits - 1); };
      for_each_partition(remaining, [&](Partition& partition, int64_t start) {
        partition.histogram.fill(0);
        for (int64_t i = 0, n = partition.contenders; i < n; ++i) ++partition.histogram[digit_of(source[start + i])];
      });
      int digit = kDigits - 1;
      const int64_t work = remaining;
      for (; (remaining = count_of(digit)) < k; --digit) k -= remaining;
      for_each_partition(work, [&, digit](Partition& partition, int64_t start) {
        const K *next = source + start, *end = next + partition.contenders;
        K* out = contenders_ + start;
        for (; next != end; ++next) {
          const K key = *next;
          *out = key;
          out += digit_of(key) == digit;
        }
        partition.contenders = partition.histogram[digit];
      });
    }
    if (shift == 0 && remaining > kFewKeys) {  // all contenders tie
      int rank = 0;
      while (partitions_[rank].contenders == 0) ++rank;
      return source[Team{rank, partition_count_}.begin(size_)];
    }
    K* end = contenders_;
    for (int rank = 0; rank < partition_count_; ++rank) {
      const K* first = source + Team{rank, partition_count_}.begin(size_);
      for (int64_t i = 0; i < partitions_[rank].contenders; ++i) *end++ = first[i];
    }
    std::nth_element(contenders_, contenders_ + k - 1, end, std::greater{});
    const K found = contenders_[k - 1];
    k -= std::count_if(contenders_, end, [found](K key) { return key > found; });
    return found;
  }

  // Calls body(partition, its first index), on threads if there is enough `work`.
  template <class Body>
  void for_each_partition(int64_t work, Body&& body) {
    parallel_for(threads_for(partition_count_, work, kCandidatesPerThread), partition_count_,
                 [&](int first, int last) {
                   for (int rank = first; rank < last; ++rank)
                     body(partitions_[rank], Team{rank, partition_count_}.begin(size_));
                 });
  }

 private:
  // Keeps only the keys between two quantiles of a sample, which costs less than one histogram does. Leaves in
  // `shift` the number of low bits in which they differ. Changes nothing if the k-th key is not among them.
  bool narrow_by_sample(const K* keys, int64_t& k, int64_t& remaining, int& shift) {
    K sample[kMaxSampleCount];
    const int64_t count = std::min(size_ / 64, kMaxSampleCount), stretch = size_ / count;
    for (int64_t i = 0; i < count; ++i) sample[i] = keys[i * stretch + i * 37 % 64];
    const double rank = double(k) * count / size_, margin = 3 * std::sqrt(rank * (1 - rank / count)) + 2;
    const auto get_quantile = [&](int64_t index) {
      std::nth_element(sample, sample + index, sample + count, std::greater{});
      return sample[index];
    };
    const K high = rank < margin ? ~K{0} : get_quantile(int64_t(rank - margin));
    const K low = rank + margin >= count ? 0 : get_quantile(int64_t(rank + margin));
    for_each_partition(size_, [&, low, high](Partition& partition, int64_t start) {
      partition.above = 0, partition.between = 0;
      for (int64_t first = start, last = start + partition.contenders; first < last; first += 64) {
        const int length = int(std::min<int64_t>(64, last - first));
        uint8_t is_between[64] = {};
        K above = 0;
        const K *block = keys + first, upper = high, lower = low;  // byte stores could alias the captures
#pragma omp simd reduction(+ : above)
        for (int i = 0; i < length; ++i) {
          above += block[i] > upper;
          is_between[i] = block[i] - lower <= upper - lower;
        }
        uint64_t bits = 0;
        for (int i = 0; i < 64; i += 8) {
          uint64_t bytes;
          std::memcpy(&bytes, is_between + i, sizeof bytes);
          bits |= bytes * 0x0102040810204080 >> 56 << i;  // gathers the low bit of each byte
        }
        K* out = contenders_ + start + partition.between;
        partition.above += above, partition.between += std::popcount(bits);
        for (; bits; bits &= bits - 1) *out++ = block[std::countr_zero(bits)];
      }
    });
    int64_t above = 0, between = 0;
    for (int index = 0; index < partition_count_; ++index) above += partitions_[index].above, between += partitions_[index].between;
    if (k <= above || k > above + between) return false;
    for (int index = 0; index < partition_count_; ++index) partitions_[index].contenders = partitions_[index].between;
    k -= above, remaining = between, shift = std::bit_width(low ^ high);
    return true;
  }

  int64_t count_of(int digit) const {
    int64_t count = 0;
    for (int rank = 0; rank < partition_count_; ++rank) count += partitions_[rank].histogram[digit];
    return count;
  }

  K* contenders_;
  int64_t size_;
  std::vector<Partition>::iterator partitions_;
  int partition_count_;
};

// The index just past the n-th key that equals `key`.
template <class K>
int64_t past_nth(const K* keys, int64_t size, K key, int64_t n) {
  int64_t i = 0;
  for (; i + kFewKeys <= size; i += kFewKeys) {
    int found = 0;
    for (int j = 0; j < kFewKeys; ++j) found += keys[i + j] == key;
    if (found >= n) break;
    n -= found;
  }
  for (; n > 0; ++i) n -= keys[i] == key;
  return i;
}

// Marks the keys from `lowest` up and sums their losses.
template <class R>
double mark(const Key<R>* __restrict keys, const R* __restrict losses, int64_t count, Key<R> lowest,
            uint8_t* __restrict kept) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) {
    const bool keep = keys[i] >= lowest;
    kept[i] = keep;
    total += std::bit_cast<R>(std::bit_cast<Key<R>>(R(losses[i])) & -Key<R>(keep));
  }
  return total;
}

template <class R>
struct Selection {
  using K = Key<R>;
  const R *losses, *scores;
  const void* validity;
  Dtype validity_dtype;
  bool* kept;
  int64_t size;
  Rule rule;
  K *keys, *contenders;
  double* block_sums;

  void make_keys(int64_t start, Partition& partition) const {
    if (!validity) return make_keys(start, partition, [](int64_t) { return true; });
    if (validity_dtype == kBool) {
      return make_keys(start, partition, [flags = static_cast<const uint8_t*>(validity)](int64_t i) { return flags[i]; });
    }
    make_keys(start, partition, [counts = static_cast<const R*>(validity)](int64_t i) { return counts[i]; });
  }

  // Gives invalid candidates the key 0.
  template <class GetValidity>
  void make_keys(int64_t start, Partition& partition, GetValidity get_validity) const {
    // The compiler cannot vectorize over members.
    const R threshold = R(rule.threshold), *losses = this->losses, *scores = this->scores;
    K* const keys = this->keys;
    partition.valid = partition.forced = 0;
    for (int64_t first = start, last = start + partition.contenders; first < last; first += kBlock) {
      K valid_count = 0, forced_count = 0;
      const int64_t end = std::min(first + kBlock, last);
#pragma omp simd reduction(+ : valid_count, forced_count)
      for (int64_t i = first; i < end; ++i) {
        const K is_valid = get_validity(i) != 0;
        keys[i] = key_of(scores[i]) & -is_valid;
        valid_count += is_valid;
        forced_count += is_valid & (K(losses[i] > threshold) | K(scores[i] != scores[i]));
      }
      partition.valid += valid_count;
      partition.forced += forced_count;
    }
  }

  // Returns how many it kept.
  int64_t run(int64_t group, std::vector<Partition>::iterator partitions, int threads) const {
    const int64_t start = group * size, blocks = ceil_div(size, kBlock);
    for (int rank = 0; rank < threads; ++rank) {
      partitions[rank].contenders = Team{rank, threads}.end(size) - Team{rank, threads}.begin(size);
    }
    Search<K> search(contenders + start, size, partitions, threads);
    search.for_each_partition(size, [&](Partition& partition, int64_t first) { make_keys(start + first, partition); });
    int64_t valid_count = 0, forced = 0;
    for (int rank = 0; rank < threads; ++rank)
      valid_count += partitions[rank].valid, forced += partitions[rank].forced;

    const int64_t k = rule.count(valid_count, forced);
    K lowest = 1;
    int64_t ties_end = size;  // ties with the lowest kept key lose from this index on
    if (k < valid_count) {
      int64_t ties = k;
      lowest = search.find(keys + start, ties);
      ties_end = past_nth(keys + start, size, lowest, ties);
    }
    // Every NaN is kept, so the largest key has no losing ties and must not wrap round.
    const K lowest_after = std::max<K>(lowest, lowest + 1);
    parallel_for(threads, blocks, [&](int64_t first, int64_t last) {
      const auto mark_between = [&](int64_t from, int64_t to, K key) {
        return mark(keys + start + from, losses + start + from, to - from, key,
                    reinterpret_cast<uint8_t*>(kept) + start + from);
      };
      for (int64_t block = first; block < last; ++block) {
        const int64_t from = block * kBlock, to = std::min(from + kBlock, size);
        const int64_t cut = std::clamp(ties_end, from, to);
        block_sums[group * blocks + block] =
            mark_between(from, cut, lowest) + mark_between(cut, to, lowest_after);
      }
    });
    return k;
  }
};

}  // namespace

void select_hardest(const SelectionArguments& arguments) {
  const int64_t groups = arguments.group_count, size = arguments.group_size;
  int threads = arguments.thread_count;
  dispatch_real(arguments.dtype, [&]<class R>() {
    const int64_t candidates = groups * size;
    const auto keys = std::make_unique_for_overwrite<Key<R>[]>(2 * candidates);
    advise_huge_pages(keys.get(), 2 * candidates * sizeof(R));
    std::vector<double> block_sums(groups * ceil_div(size, kBlock));
    std::vector<int64_t> counts(groups);
    const Selection<R> selection{static_cast<const R*>(arguments.losses),
                                 static_cast<const R*>(arguments.scores),
                                 arguments.validity,
                                 arguments.validity_dtype,
                                 arguments.kept,
                                 size,
                                 {arguments.ratio, arguments.min_kept, arguments.threshold},
                                 keys.get(),
                                 keys.get() + candidates,
                                 block_sums.data()};

    threads = threads_for(threads, candidates, kCandidatesPerThread);
    std::vector<Partition> partitions(threads);
    const bool thread_per_group = groups >= threads;
    parallel(thread_per_group ? threads : 1, [&](Team team) {
      for (int64_t group = team.begin(groups); group < team.end(groups); ++group) {
        counts[group] = selection.run(group, partitions.begin() + team.rank, thread_per_group ? 1 : threads);
      }
    });
    const double count = double(std::accumulate(counts.begin(), counts.end(), int64_t{0}));
    const double total = std::accumulate(block_sums.begin(), block_sums.end(), 0.0);
    *static_cast<R*>(arguments.mean_loss) = R(total / std::max(count, 1.0));
    *static_cast<R*>(arguments.kept_count) = R(count);
  });
}

void compute_loss_gradients(const LossGradientArguments& arguments) {
  dispatch_real(arguments.dtype, [&]<class R>() {
    const R scale = *static_cast<const R*>(arguments.grad_output) / *static_cast<const R*>(arguments.kept_count);
    advise_huge_pages(arguments.grad_losses, arguments.size * sizeof(R));
    const int threads = threads_for(arguments.thread_count, arguments.size, 4 * kCandidatesPerThread);
    parallel_for(threads, arguments.size, [&](int64_t first, int64_t last) {
      const uint8_t* __restrict kept = reinterpret_cast<const uint8_t*>(arguments.kept);
      R* __restrict gradients = static_cast<R*>(arguments.grad_losses);
      const R kept_gradient = scale;
      for (int64_t i = first; i < last; ++i) gradients[i] = kept[i] ? kept_gradient : 0;
    });
  });
}

}  // namespace fastdenoise::ohem
