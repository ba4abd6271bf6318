#include "noise/cuda/sample.cuh"

namespace fastdenoise::noise {

template void launch<Replacement<false>>(const Job&, const QuadJob&, cudaStream_t);
template void launch<Replacement<true>>(const Job&, const QuadJob&, cudaStream_t);

}  // namespace fastdenoise::noise
