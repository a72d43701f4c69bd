// The higher derivatives of the norms. One more operator gives all their second-order terms, whose
// formulas are in kernels/simd/norm.h.
#pragma once

#include "batchrules/layers/norm_formula.h"

namespace batchrules {

// The tensors of a norm's backward operator.
template <class T = Tensor>
struct NormPullback {
  T grad{}, x{}, mean{}, rstd{}, weight{};
};

// Along a change of the inputs: the change of y, and those of the gradients of x and the weight.
template <class T = Tensor>
struct NormChanges {
  T y{}, x{}, weight{};
};

// The start of that operator's schema. The backward operator's options follow.
constexpr const char* kNormChangesTensors =
    "Tensor? grad, Tensor x, Tensor? mean, Tensor rstd, Tensor? weight, Tensor? dx, Tensor? "
    "dweight, Tensor? dbias";

// In primitive operators. All broadcast against x, and the weight's result is not yet summed. With
// no `dims` the statistics do not depend on x.
NormChanges<> changes_by_formula(const Tensor& grad, const Tensor& x, const Statistics& statistics,
                                 const Tensor& weight, const Affine<>& change, const Dims& dims,
                                 NormChanges<bool> wanted);

// The derivative and the tangent of a backward operator, by way of `changes`.
Tensors norm_backward_derivative(const Saved<NormPullback, Affine>& saved, const Fused& changes);
Tensors norm_backward_tangent(const Saved<NormPullback, Affine>& saved, const Fused& changes);

}  // namespace batchrules
