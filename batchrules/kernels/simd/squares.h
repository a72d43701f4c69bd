// Squared norms of per-sample gradients, from their elements or from their factors.
#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

// squares[lane] = the sum of the squares of its `length` values, which are floats or of 16 bits.
template <class S>
struct RowSquares {
  int64_t lanes, length;
  Lanes<S> values;
  float* squares;
};

// total[i] = the sum of weights[lane] * values[lane][i], for values of 16 bits.
template <class S>
struct WeightedRows {
  int64_t lanes, length;
  Lanes<S> values;
  const float* weights;
  float* total;
};

// For left^T right, of [lanes, tokens, rows] and [lanes, tokens, columns]. The results are
// [kSums, lanes], as _reductions/token_products.py defines them.
struct OuterSquares {
  enum { kValue, kAbsolute, kReach, kDiagonal, kEnergy, kSums };
  int64_t lanes, tokens, rows, columns;
  Matrices left, right;
  float* results;
  // [lanes, tokens], if given: only tokens of one group meet, and those of a negative one add
  // nothing.
  const int32_t* groups = nullptr;
};

}  // namespace batchrules::simd
