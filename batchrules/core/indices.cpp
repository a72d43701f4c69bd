#include "batchrules/core/indices.h"

namespace batchrules {

Tensor lane_starts(const SymInt& lanes, const SymInt& size, const Tensor& like) {
  Shape shape(like.dim(), 1);
  shape[0] = lanes;
  const auto options = like.options().dtype(at::kLong);
  const bool stepped = !(lanes * size).is_symbolic() && size != 0;
  return (stepped ? at::arange(0, lanes * size, size, options)
                  : at::arange(lanes, options) * Scalar(size))
      .view_symint(shape);
}

Tensor fold_indices(const Tensor& indices, const SymInt& lanes, const SymInt& size) {
  return at::where(in_range(indices, size), indices + lane_starts(lanes, size, indices), -1);
}

bool may_get_gradient(const Tensor& value) {
  if (count_transforms(Transform::kGrad) > 0) return true;
  return at::GradMode::is_enabled() && innermost_value(value).requires_grad();
}

}  // namespace batchrules
