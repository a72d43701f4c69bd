// The determinant, where it may be differentiated twice. Under a transform PyTorch takes every
// matrix's gradient from its singular vectors, whose derivative is NaN where singular values tie.
#include <ATen/TensorSubclassLikeUtils.h>

#include <cfloat>

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

Tensor pivots_of(const Tensor& matrices) {
  return std::get<0>(at::linalg_lu_factor_ex(matrices)).diagonal(0, -2, -1);
}

// PyTorch's value, with every derivative of the product of the pivots. None may be zero.
Tensor regular(const Tensor& matrices) {
  const Tensor pivots = pivots_of(matrices);
  return at::linalg_det(matrices.detach()) * (pivots / pivots.detach()).log().sum(-1).exp();
}

// Whether no sample has a true element, if that can be seen.
bool plainly_none(const Tensor& flags) {
  bool none = false;
  without_transforms([&] {
    const Tensor all = innermost_value(flags);
    none = !all.is_meta() && !at::isTensorSubclassLike(all) && !all.any().item<bool>();
  });
  return none;
}

std::optional<Tensor> determinant(const Tensor& a) {
  const bool outside = at::GradMode::is_enabled() && innermost_value(a).requires_grad();
  const ScalarType real = c10::toRealValueType(a.scalar_type());
  if (count_transforms(Transform::kGrad) + count_transforms(Transform::kJvp) + outside < 2 ||
      a.dim() < 2 || a.sym_size(-1) != a.sym_size(-2) || a.sym_size(-1) < 2 ||
      (real != at::kFloat && real != at::kDouble)) {
    return std::nullopt;
  }
  const ModeGuard as_pytorch(Mode::kNoRewrites);
  const Tensor sizes = pivots_of(a.detach()).abs();
  const double rounding = 100 * (real == at::kDouble ? DBL_EPSILON : FLT_EPSILON);
  // A matrix that is not finite counts as regular, since its SVD would raise for the whole batch.
  const Tensor largest = sizes.amax(-1);
  const Tensor singular = (sizes.amin(-1) <= rounding * largest) & largest.isfinite();
  if (plainly_none(singular)) return regular(a);
  // Each formula gets a matrix that suits both in place of the other's.
  const Tensor harmless =
      at::diag(at::arange(1, a.sym_size(-1) + 1, a.options().dtype(real))).to(a.scalar_type());
  const Tensor whole = singular.unsqueeze(-1).unsqueeze(-1);
  return at::where(singular, at::linalg_det(at::where(whole, a, harmless)),
                   regular(at::where(whole, harmless, a)));
}

}  // namespace

RULES(rules) { rules.rewrite<determinant>("linalg_det", "det"); }

}  // namespace batchrules
