// PReLU, caught above autograd. PyTorch's derivative builds a slope gradient as large as the input.
#include "batchrules/core/fused.h"
#include "batchrules/core/result_layout.h"
#include "batchrules/core/rules.h"
#include "batchrules/kernels/norm.h"
#include "batchrules/layers/norm_formula.h"

namespace batchrules {

template <class T = Tensor>
struct Prelu {
  T x{}, slope{};
};

namespace {

// [L, C] -> [L, 1, C, 1, ...] for x: [L, N, C, ...], and [L, 1] -> [L, 1, ...] for any x.
Tensor over_channels(const Tensor& slope, const Tensor& x) {
  Shape sizes(x.dim(), 1);
  sizes[0] = slope.sym_size(0);
  if (x.dim() > 2) sizes[2] = slope.sym_size(1);
  return slope.reshape_symint(sizes);
}

Tensors portable(const Tensor& x, const Tensor& slope) {
  return {at::_prelu_kernel(x, over_channels(slope, x))};
}

Tensors primitive(const Tensor& x, const Tensor& slope) {
  return {at::where(x > 0, x, x * over_channels(slope, x))};
}

Tensors gradients(const Tensor& grad_x, const Tensor& terms, const Tensor& slope,
                  Prelu<bool> wanted) {
  Dims summed = dim_range(1, terms.dim());
  if (terms.dim() > 2 && slope.sym_size(1) != 1) summed.erase(summed.begin() + 1);
  const Shape sizes{terms.sym_size(0), slope.sym_size(1)};
  return {
      wanted.x ? grad_x : Tensor(),
      wanted.slope ? sum_over(terms, summed, terms.scalar_type()).reshape_symint(sizes) : Tensor()};
}

Tensors portable_backward(const Tensor& grad, const Tensor& x, const Tensor& slope,
                          Prelu<bool> wanted) {
  const SymInt lanes = count_lanes({grad, x, slope});
  const auto [grad_x, terms] = at::_prelu_kernel_backward(
      expand_lanes(grad, lanes), expand_lanes(x, lanes), over_channels(slope, x));
  return gradients(grad_x, terms, slope, wanted);
}

Tensors primitive_backward(const Tensor& grad, const Tensor& x, const Tensor& slope,
                           Prelu<bool> wanted) {
  const Tensor positive = x > 0;
  return gradients(at::where(positive, grad, grad * over_channels(slope, x)),
                   (grad * x).masked_fill(positive, 0), slope, wanted);
}

const Fused backward({.name = "prelu_backward",
                      .arguments = "Tensor grad, Tensor x, Tensor slope, int wanted",
                      .outputs = 2,
                      .kernel = Fused::typed<kernels::prelu_backward>,
                      .portable = Fused::typed<portable_backward>,
                      .primitive = Fused::typed<primitive_backward>});

Tensors derivative(const Saved<Prelu>& saved) {
  return saved.call(backward, saved.grads.y, saved.inputs, saved.needs);
}

// The slope of x is the same in both directions, and the slopes act on its negative part.
Tensors tangent(const Saved<Prelu>& saved) {
  const Tensor x = kept_apart(saved.inputs.x, saved), dx = kept_apart(saved.tangents.x, saved),
               &dslope = saved.tangents.slope;
  return {sum_of(dx.defined()
                     ? saved.call(backward, dx, x, saved.inputs.slope, Prelu<bool>{.x = true})[0]
                     : dx,
                 dslope.defined() ? saved.call(saved.forward, x.clamp_max(0), dslope)[0] : dslope)};
}

const Fused forward({.name = "prelu",
                     .arguments = "Tensor x, Tensor slope",
                     .outputs = 1,
                     .kernel = Fused::typed<kernels::prelu>,
                     .portable = Fused::typed<portable>,
                     .primitive = Fused::typed<primitive>,
                     .derivative = Fused::derived<derivative>,
                     .tangent = Fused::derived<tangent>});

Tensor prelu(const Tensor& x, const Tensor& slope) {
  const SymInt count = slope.sym_numel();
  RULE_EXPECT(slope.dim() <= 1 && (count == 1 || (x.dim() >= 2 && count == x.sym_size(1))),
              "expected one slope, or one a channel");
  RULE_EXPECT(x.is_floating_point() && x.itemsize() > 1 && slope.scalar_type() == x.scalar_type(),
              "expected an input and slopes of one floating-point dtype");
  return laid_out_as(forward(x, slope.dim() == 1 ? slope : slope.unsqueeze(0))[0], x);
}

}  // namespace

RULES(rules) { rules.rewrite<prelu>("prelu"); }

}  // namespace batchrules
