// Squared norms of per-sample gradients, from their elements or from their factors.
#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

// squares[lane] = the sum of the squares of its `length` values.
struct RowSquares {
  int64_t lanes, length;
  Lanes<float> values;
  double* squares;
};

// For left^T right, of [lanes, tokens, rows] and [lanes, tokens, columns]. The results are
// [3, lanes]: the value, reach and hidden part of _reductions/norms.py.
struct OuterSquares {
  int64_t lanes, tokens, rows, columns;
  Matrices left, right;
  double* results;
};

}  // namespace batchrules::simd
