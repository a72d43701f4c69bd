#include "batchrules/backward/linear.h"

#include "batchrules/forward/linear.h"

namespace batchrules {
namespace {

// grad: [L, *, O] -> [L, *, I], [L, O, I] and [L, O].
template <Product multiply>
Tensors apply(const Tensor& grad, const Tensor& x, const Tensor& weight, Mask wanted) {
  // The gradient of a sum is one number, expanded.
  const Tensor rows = grad.sym_stride(-1) == 0 ? as_rows(grad).contiguous() : as_rows(grad);
  Tensors grads(3);
  if (has(wanted, 0)) {
    grads[0] = multiply(rows, weight, {});
    Shape sizes = grad.sym_sizes().vec();
    sizes.front() = grads[0].sym_size(0);
    sizes.back() = weight.sym_size(2);
    grads[0] = grads[0].view_symint(sizes);
  }
  if (has(wanted, 1)) grads[1] = multiply(rows.transpose(1, 2), as_rows(x), {});
  if (has(wanted, 2)) grads[2] = rows.sum(1);
  return grads;
}

const Fused fused({.name = "linear_backward",
                   .arguments = "Tensor grad, Tensor? x, Tensor? weight, int wanted",
                   .outputs = 3,
                   .kernel = Fused::typed<apply<fastest_product>>,
                   .portable = Fused::typed<apply<portable_product>>});

}  // namespace

Tensors linear_derivative(const Saved& saved) {
  const Stack arguments{saved.grads[0], saved.inputs[0], saved.inputs[1], saved.needs};
  constexpr int64_t kRows = Rows::kAnyLeading, kParameter = Rows::kParameter;
  return saved.call_pooled(
      0b110, fused, {{kRows, kRows, kParameter}, {kRows, kParameter, kParameter}}, arguments);
}

}  // namespace batchrules
