// Declared apart from its definition, so that the models compile in parallel, a few in each file.
#pragma once

#include <cuda_runtime.h>

#include "noise/core/models.h"
#include "noise/cuda/quad_job.cuh"

namespace fastdenoise::noise {

template <class Model>
void launch(const Job& job, const QuadJob& piece, cudaStream_t stream);

}  // namespace fastdenoise::noise
