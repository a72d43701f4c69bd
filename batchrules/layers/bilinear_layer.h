// The higher derivatives of a layer that is linear in each of x and the weight. They are all calls
// of its own two operators, and a term with a factor that is known to be zero is skipped.
#pragma once

#include "batchrules/layers/affine.h"

namespace batchrules {

// The forward operator takes an Affine and options, and the backward one a Pullback, the same
// options, and the gradients that are wanted.
struct BilinearLayer {
  Output<> tangent(const Saved<Affine>& saved) const;
  Pullback<> backward_derivative(const Saved<Pullback, Affine>& saved) const;
  Affine<> backward_tangent(const Saved<Pullback, Affine>& saved) const;

  const Fused &forward, &backward;
  const Rows& rows;  // Of the backward operator.
  int64_t channels;  // The dimension of a sample's output that the bias runs along.
};

// For a Definition.
template <const BilinearLayer& (*layer)(), auto formula>
Tensors by_formula_of(const Context& context) {
  return listed((layer().*formula)(context));
}

}  // namespace batchrules
