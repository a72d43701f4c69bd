// SiLU and Mish, caught above autograd. Their backward operators have no derivatives, so under
// torch.func.grad PyTorch uses formulas of 8 and 12 operators instead.
#include <ATen/OpMathType.h>

#include "batchrules/core/fused.h"
#include "batchrules/core/rules.h"

namespace batchrules {

template <class T = Tensor>
struct Slope {
  T grad{}, x{};
};

namespace {

Tensors portable(const Tensor& x, bool mish) { return {mish ? at::mish(x) : at::silu(x)}; }

Tensors portable_backward(const Tensor& grad, const Tensor& x, bool mish) {
  const SymInt lanes = count_lanes({grad, x});
  const auto backward = mish ? at::mish_backward : at::silu_backward;
  // With one x for all lanes, its slope is computed once.
  if (x.sym_size(0) != lanes) return {grad * backward(at::ones_like(x), x)};
  return {backward(expand_lanes(grad, lanes), x)};
}

// grad * change * the activation's second derivative, where x is the only thing that has changed.
Tensor curved(const Saved<Slope>& saved, const Tensor& change) {
  const auto& [grad, x] = saved.inputs;
  const Tensor wide = cast(x, at::toOpMathType(x.scalar_type())), sigmoid = wide.sigmoid();
  // The activation is x * gate(x), with gate'' = gate' * bend.
  const bool mish = saved.option<bool>("mish");
  const Tensor gate = mish ? at::softplus(wide).tanh() : sigmoid;
  const Tensor bend = mish ? at::addcmul(1 - sigmoid, gate, sigmoid, -2) : at::rsub(sigmoid, 1, 2);
  const Tensor factor = wide * bend + 2;
  const Tensor second =
      mish ? at::tanh_backward(factor * sigmoid, gate) : at::sigmoid_backward(factor, gate);
  return cast(second * grad * change, x.scalar_type());
}

// The backward operator is linear in grad, and its Jacobians are diagonal.
Tensor sloped(const Saved<Slope>& saved, const Tensor& change) {
  return saved.call(saved.forward, change, saved.inputs.x, saved.option<bool>("mish"))[0];
}

Slope<> backward_derivative(const Saved<Slope>& saved) {
  return {saved.needs.grad ? sloped(saved, saved.grads.y) : Tensor(),
          saved.needs.x ? curved(saved, saved.grads.y) : Tensor()};
}

Tensors backward_tangent(const Saved<Slope>& saved) {
  const auto& [dgrad, dx] = saved.tangents;
  return {sum_of(dgrad.defined() ? sloped(saved, dgrad) : dgrad,
                 dx.defined() ? curved(saved, dx) : dx)};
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
                      .primitive = Fused::typed<primitive_backward>,
                      .derivative = Fused::derived<backward_derivative>,
                      .tangent = Fused::derived<backward_tangent>});

Tensors derivative(const Saved<Input>& saved) {
  return saved.call(backward, saved.grads.y, saved.inputs.x, saved.option<bool>("mish"));
}

Tensors tangent(const Saved<Input>& saved) {
  return saved.call(backward, kept_apart(saved.tangents.x, saved),
                    kept_apart(saved.inputs.x, saved), saved.option<bool>("mish"));
}

const Fused forward({.name = "silu_mish",
                     .arguments = "Tensor x, bool mish",
                     .outputs = 1,
                     .portable = Fused::typed<portable>,
                     .derivative = Fused::derived<derivative>,
                     .tangent = Fused::derived<tangent>});

// Forward mode takes those formulas too, and the tangent of Mish's overflows.
bool is_recorded(const Tensor& x) {
  return x.is_floating_point() && at::GradMode::is_enabled() &&
         (x.requires_grad() || x._fw_grad(0).defined());
}

template <bool mish>
std::optional<Tensor> activate(const Tensor& x) {
  if (!is_recorded(x)) return std::nullopt;
  // A tangent's own tangent may be recorded unseen, and PyTorch's formula would not keep x for it.
  return forward(count_transforms(Transform::kJvp) > 1 ? x.clone() : x, mish)[0];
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
