// Attention that never holds more than a few rows of scores.
#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

// [lanes, batch, heads, rows, columns] with contiguous columns. A stride is 0 where it broadcasts.
template <class T>
struct Heads {
  T* data = nullptr;
  int64_t lane_stride = 0, batch_stride = 0, head_stride = 0, row_stride = 0;

  T* at(int64_t lane, int64_t item, int64_t head, int64_t row = 0) const {
    return data + lane * lane_stride + item * batch_stride + head * head_stride + row * row_stride;
  }
};

struct Scores {
  int64_t lanes, batch, heads, key_heads, queries, keys, features;
  float scale;
  bool causal;
  Heads<const float> query, key, value, mask;  // The mask is added, and may be absent.
};

// The logsumexp has one column. Where a row has no visible key, it and the output are 0.
struct Attention {
  Scores scores;
  Heads<float> output, logsumexp;
};

struct AttentionBackward {
  Scores scores;
  Heads<const float> grad, output, logsumexp;
  Heads<float> grad_query, grad_key, grad_value;
};

}  // namespace batchrules::simd
