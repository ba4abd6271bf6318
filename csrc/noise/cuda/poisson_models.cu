#include "noise/cuda/sample.cuh"

namespace fastdenoise::noise {

template void launch<ShotAndRead<true>>(const Job&, const QuadJob&, cudaStream_t);
template void launch<Sensor>(const Job&, const QuadJob&, cudaStream_t);

}  // namespace fastdenoise::noise
