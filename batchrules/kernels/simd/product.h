#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

struct Matrices {
  Lanes<float> lanes;
  int64_t row_stride, column_stride;
};

// c[lane] = a[lane] * b[lane] + bias[lane], with c a contiguous [lanes, rows, columns].
struct Product {
  int64_t lanes, rows, depth, columns;
  Matrices a, b;
  Lanes<float> bias;
  float* c;
};

}  // namespace batchrules::simd
