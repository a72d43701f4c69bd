// The vocabulary that every rule shares.
#pragma once

#include <ATen/ATen.h>

#include <optional>
#include <tuple>
#include <vector>

namespace batchrules {

using at::Scalar;
using at::ScalarType;
using at::Tensor;
using c10::IValue;
using c10::SymInt;

// Sizes are symbolic under torch.compile with dynamic shapes, so rules use the sym_ accessors.
using Shape = std::vector<SymInt>;
using Dims = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

// begin, begin + 1, ..., end - 1.
inline Dims dim_range(int64_t begin, int64_t end) {
  Dims dims;
  for (int64_t dim = begin; dim < end; ++dim) dims.push_back(dim);
  return dims;
}

inline Shape concat(c10::SymIntArrayRef head, c10::SymIntArrayRef tail) {
  Shape shape(head.begin(), head.end());
  shape.insert(shape.end(), tail.begin(), tail.end());
  return shape;
}

inline SymInt product(c10::SymIntArrayRef sizes) {
  SymInt count = 1;
  for (const auto& size : sizes) count *= size;
  return count;
}

// Dispatches nothing where the dtype is right already. An absent tensor stays absent.
inline Tensor cast(const Tensor& tensor, ScalarType dtype) {
  return tensor.defined() && tensor.scalar_type() != dtype ? tensor.to(dtype) : tensor;
}

}  // namespace batchrules
