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

// patches[image, place, channel, tap] = images[image, channel, sources[place, tap]], or zero where
// the source is negative. All are contiguous.
struct Patches {
  int64_t count, channels, plane, places, taps;
  const float* images;
  const int64_t* sources;
  float* patches;
};

// Sums each lane's rows [each, width] that have one index. The sums come by rising index, and then
// zeros with the index -1. Rows whose index is negative are left out.
struct Coalesce {
  int64_t lanes, each, width;
  Lanes<int64_t> indices;
  Lanes<float> rows;
  int64_t* distinct;
  float* sums;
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
