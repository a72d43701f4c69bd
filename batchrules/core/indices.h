// Indices under a folded batch, where a bad one would land in another sample's data.
#pragma once

#include "batchrules/core/batched.h"

namespace batchrules {

inline bool is_index(ScalarType dtype) { return dtype == at::kLong || dtype == at::kInt; }

// Whether each index is in [0, size).
inline Tensor in_range(const Tensor& indices, const SymInt& size) {
  return (indices >= 0).logical_and(indices < Scalar(size));
}

// [lanes, 1, ...] of `like`'s rank: 0, size, 2 * size, ...
Tensor lane_starts(const SymInt& lanes, const SymInt& size, const Tensor& like);

// [L or 1, *S] of indices into `size` rows -> [L, *S] of indices into L * size rows. One that is
// out of range becomes -1, which is out of range still.
Tensor fold_indices(const Tensor& indices, const SymInt& lanes, const SymInt& size);

// Whether a level below this one, or plain autograd, may send a gradient to this physical tensor.
bool may_get_gradient(const Tensor& value);

}  // namespace batchrules
