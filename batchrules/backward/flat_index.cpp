#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// Element k of the source gets the gradient at the k-th true position, if there is one.
Tensor masked_scatter_backward(const Tensor& grad, const Tensor& mask, const Shape& sizes) {
  const SymInt count = product(sizes);
  const Tensors both = at::broadcast_tensors({grad, mask});
  const Tensor wanted = both[1].flatten();
  // Slot `count` collects the rest.
  const Tensor slots = at::where(wanted, wanted.cumsum(0) - 1, count);
  return at::zeros_symint({count + 1}, grad.options())
      .scatter(0, slots, both[0].flatten())
      .narrow_symint(0, 0, count)
      .reshape_symint(sizes);
}

}  // namespace

RULES(rules) { rules.decompose<masked_scatter_backward>("masked_scatter_backward"); }

}  // namespace batchrules
