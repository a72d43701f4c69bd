#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

struct PoolAxis {
  int64_t input, output, window, stride, padding, dilation;
};

// Contiguous planes. As in PyTorch, the first maximum of a window wins, or else its last NaN.
struct MaxPool {
  int64_t planes;
  PoolAxis deep, down, across;
  const float* x;
  float* y;
  int64_t* indices;
};

}  // namespace batchrules::simd
