// SiLU and Mish, caught above autograd. Their backward operators have no derivatives, so under
// torch.func.grad PyTorch uses formulas of 8 and 12 operators instead.
#include <ATen/OpMathType.h>

#include "batchrules/core/fused.h"
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

Tensors portable(const Tensor& x, bool mish) { return {mish ? at::mish(x) : at::silu(x)}; }

Tensors portable_backward(const Tensor& grad, const Tensor& x, bool mish) {
  const SymInt lanes = count_lanes({grad, x});
  const auto backward = mish ? at::mish_backward : at::silu_backward;
  // With one x for all lanes, its slope is computed once.
  if (x.sym_size(0) != lanes) return {grad * backward(at::ones_like(x), x)};
  return {backward(expand_lanes(grad, lanes), x)};
}

Tensors primitive_backward(const Tensor& grad, const Tensor& x, bool mish) {
  const Tensor wide = cast(x, at::toOpMathType(x.scalar_type())), sigmoid = wide.sigmoid();
  const Tensor gate = mish ? at::softplus(wide).tanh() : sigmoid;
  const Tensor slope = gate + wide * sigmoid * (1 - (mish ? gate.square() : sigmoid));
  return {cast(grad * slope, x.scalar_type())};
}

const Fused backward({.name = "silu_mish_backward",
                      .arguments = "Tensor grad, Tensor x, bool mish",
                      .outputs = 1,
                      .portable = Fused::typed<portable_backward>,
                      .primitive = Fused::typed<primitive_backward>});

Tensors derivative(const Saved<Input>& saved) {
  return saved.call(backward, saved.grads.y, saved.inputs.x, saved.option<bool>("mish"));
}

const Fused forward({.name = "silu_mish",
                     .arguments = "Tensor x, bool mish",
                     .outputs = 1,
                     .portable = Fused::typed<portable>,
                     .derivative = Fused::derived<derivative>});

bool is_recorded(const Tensor& x) {
  return x.is_floating_point() && x.requires_grad() && at::GradMode::is_enabled();
}

template <bool mish>
std::optional<Tensor> activate(const Tensor& x) {
  if (!is_recorded(x)) return std::nullopt;
  return forward(x, mish)[0];
}

// Autograd would copy x too, to keep it for the derivative.
template <bool mish>
std::optional<Tensor> activate_in_place(const Tensor& x) {
  if (!is_recorded(x)) return std::nullopt;
  return x.copy_(forward(x.clone(), mish)[0]);
}

template <bool mish>
std::optional<Tensor> activation_backward(const Tensor& grad, const Tensor& x) {
  if (!x.is_floating_point() || grad.scalar_type() != x.scalar_type()) return std::nullopt;
  const Tensors both = at::broadcast_tensors({grad, x});
  return backward(both[0], both[1], mish)[0];
}

}  // namespace

RULES(rules) {
  rules.rewrite<activate<false>>("silu");
  rules.rewrite<activate<true>>("mish");
  rules.rewrite<activate_in_place<false>>("silu_");
  rules.rewrite<activate_in_place<true>>("mish_");
  rules.rewrite<activation_backward<false>>("silu_backward");
  rules.rewrite<activation_backward<true>>("mish_backward");
}

}  // namespace batchrules
