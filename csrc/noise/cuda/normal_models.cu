#include "noise/cuda/sample.cuh"

namespace fastdenoise::noise {

template void launch<Gaussian>(const Job&, const QuadJob&, cudaStream_t);
template void launch<ShotAndRead<false>>(const Job&, const QuadJob&, cudaStream_t);

}  // namespace fastdenoise::noise
