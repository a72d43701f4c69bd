#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

// c[lane] = a[lane] * b[lane] + bias[lane], with c a contiguous [lanes, rows, columns].
struct Product {
  int64_t lanes, rows, depth, columns;
  Matrices a, b;
  Lanes<float> bias;
  float* c;
  const float* scales = nullptr;  // Row k of b is multiplied by scales[k] first.
  bool accumulate = false;        // Add to c, with no bias.
};

}  // namespace batchrules::simd
