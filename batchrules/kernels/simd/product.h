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

// These have a loop of their own, with no cost for each lane. A vector has so many `floats`.
constexpr bool is_small_product(int64_t rows, int64_t depth, int64_t columns, int64_t floats) {
  return columns <= 2 * floats && depth <= 64 && rows * depth <= 1024;
}

}  // namespace batchrules::simd
