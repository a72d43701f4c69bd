// The parts of reductions over per-sample gradients that are not matrix products.
#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

// Adds each row of [lanes, rows, columns], with signs, to a ring of `buckets` numbers for its lane.
// Each run of `buckets` columns goes to consecutive places, from its start plus the row's bucket.
struct Sketch {
  int64_t lanes, rows, columns, buckets;
  Lanes<float> values, row_signs;
  Lanes<int64_t> row_buckets;
  const int64_t* column_starts;
  const float* column_signs;
  float* rings;
};

// The same for left^T right, of [lanes, terms, rows] and [lanes, terms, columns], which is not
// formed. All lanes share the rows' hashes, and `order` sorts the rows by their buckets.
struct SketchOfProduct {
  int64_t lanes, terms, rows, columns, buckets;
  Lanes<float> left, right;
  const int64_t *order, *row_buckets, *column_starts;
  const float *row_signs, *column_signs;
  float* rings;
};

// Rows of `width` numbers, each with an index into one table. `order` sorts them by that index.
struct TableRows {
  int64_t samples, each;
  const int64_t *indices, *order;
  const float* rows;
};

// Adds to products[a, b] the inner product of each pair of rows, of samples a and b, with one
// index.
struct TableProducts {
  TableRows a, b;
  int64_t width;
  float* products;
};

}  // namespace batchrules::simd
