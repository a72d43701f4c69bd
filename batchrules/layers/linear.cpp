#include "batchrules/layers/linear.h"

#include "batchrules/core/rules.h"
#include "batchrules/core/tangents.h"
#include "batchrules/kernels/product.h"
#include "batchrules/layers/bilinear_layer.h"

namespace batchrules {
namespace {

template <Product multiply>
Tensors forward_pass(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Tensor y = multiply(as_rows(x), weight.transpose(1, 2), bias);
  Shape sizes = x.sym_sizes().vec();
  sizes.front() = y.sym_size(0);
  sizes.back() = y.sym_size(2);
  return {y.view_symint(sizes)};
}

// grad: [L, *, O] -> [L, *, I], [L, O, I] and [L, O].
template <Product multiply>
Affine<> backward_pass(const Tensor& grad, const Tensor& x, const Tensor& weight,
                       Affine<bool> wanted) {
  // The gradient of a sum is one number, expanded.
  const Tensor rows = grad.sym_stride(-1) == 0 ? as_rows(grad).contiguous() : as_rows(grad);
  Affine<> grads;
  if (wanted.x) {
    grads.x = multiply(rows, weight, {});
    Shape sizes = grad.sym_sizes().vec();
    sizes.front() = grads.x.sym_size(0);
    sizes.back() = weight.sym_size(2);
    grads.x = grads.x.view_symint(sizes);
  }
  if (wanted.weight) grads.weight = multiply(rows.transpose(1, 2), as_rows(x), {});
  if (wanted.bias) {
    // A sum clears its result first.
    grads.bias =
        rows.sym_size(1) == 1 ? rows.squeeze(1).clone(at::MemoryFormat::Contiguous) : rows.sum(1);
  }
  return grads;
}

const BilinearLayer& layer();

// The gradient of x is grad times the weight, which is one more use of that weight.
Tensors backward_derivative(const Saved<Pullback, Affine>& saved) {
  if (saved.outlets.weight && saved.grads.x.defined())
    saved.outlets.weight(saved.inputs.grad, saved.grads.x);
  return listed(layer().backward_derivative(saved));
}

const Fused backward({.name = "linear_backward",
                      .arguments = "Tensor grad, Tensor? x, Tensor? weight, int wanted",
                      .outputs = 3,
                      .kernel = Fused::typed<backward_pass<fastest_product>>,
                      .portable = Fused::typed<backward_pass<portable_product>>,
                      .derivative = Fused::derived<backward_derivative>,
                      .tangent = by_formula_of<layer, &BilinearLayer::backward_tangent>,
                      .factored = mask_of(Pullback<bool>{.weight = true})});

Tensors derivative(const Saved<Affine>& saved) {
  if (saved.outlets.weight) saved.outlets.weight(saved.grads.y, saved.inputs.x);
  return saved.call_pooled(backward, layer().rows, saved.grads.y, saved.inputs.x,
                           saved.inputs.weight, saved.needs);
}

// Each of x and the weight is read only for the other's gradient.
Affine<bool> keeps(Affine<bool> needs) { return {.x = needs.weight, .weight = needs.x}; }

const Fused forward({.name = "linear",
                     .arguments = "Tensor x, Tensor weight, Tensor? bias",
                     .outputs = 1,
                     .kernel = Fused::typed<forward_pass<fastest_product>>,
                     .portable = Fused::typed<forward_pass<portable_product>>,
                     .derivative = Fused::derived<derivative>,
                     .tangent = by_formula_of<layer, &BilinearLayer::tangent>,
                     .keeps_inputs = Fused::kept<keeps>,
                     .factored = mask_of(Affine<bool>{.weight = true})});

const BilinearLayer& layer() {
  constexpr int64_t kRows = Rows::kAnyLeading, kParameter = Rows::kParameter;
  static const Rows rows{
      Rows::of(Pullback<int64_t>{.grad = kRows, .x = kRows, .weight = kParameter}),
      Rows::of(Affine<int64_t>{.x = kRows, .weight = kParameter, .bias = kParameter})};
  static const BilinearLayer formulas{forward, backward, rows, -1};
  return formulas;
}

// Whether [*, K] can be viewed as a matrix.
bool rows_fold(const Tensor& x) {
  std::optional<SymInt> step;
  for (int64_t dim = x.dim() - 2; dim >= 0; --dim) {
    if (x.sym_size(dim) == 1) continue;
    if (step && x.sym_stride(dim) != *step) return false;
    step = x.sym_stride(dim) * x.sym_size(dim);
  }
  return true;
}

// Caught above autograd: one graph node and one backward call, where PyTorch has a transpose, two
// views, a product and a sum.
std::optional<Tensor> linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (count_transforms(Transform::kVmap) == 0) return std::nullopt;
  // Where PyTorch has to copy the rows, it keeps the copy, and x may be overwritten.
  const bool copied = recording_levels(weight) != 0 && x.dim() > 2 && !rows_fold(x);
  if (const auto y = regular_linear(copied ? x.contiguous() : x, weight, bias)) return y;
  // To the product of a strided input PyTorch adds the bias in place, in any dtype that fits.
  if (bias.defined() && bias.scalar_type() != x.scalar_type() && x.dim() != 2 &&
      !x.is_contiguous()) {
    const Tensor product = at::linear(x, weight), sum = product + bias;
    RULE_EXPECT(sum.sym_sizes() == product.sym_sizes() &&
                    at::canCast(sum.scalar_type(), product.scalar_type()),
                "the bias does not suit the product");
    return cast(sum, product.scalar_type());
  }
  const ScalarType dtype = Call::current().probe()[0].toTensor().scalar_type();
  const Tensor product = at::matmul(x, weight.t());
  return bias.defined() ? cast(product + bias, dtype) : product;
}

}  // namespace

Tensor portable_product(const Tensor& a, const Tensor& b, const Tensor& bias) {
  const SymInt lanes = count_lanes({a, b, bias});
  if (count_lanes({b, bias}) == 1) {
    const Tensor rows = a.flatten(0, 1), matrix = one_lane(b);
    const Tensor c =
        bias.defined() ? at::addmm(one_lane(bias), rows, matrix) : at::mm(rows, matrix);
    return c.unflatten_symint(0, a.sym_sizes().slice(0, 2));
  }
  if (a.sym_size(2) == 1 && !bias.defined())
    return (a * b).contiguous();  // BLAS is slow at depth 1.
  const Tensor left = expand_lanes(a, lanes), right = expand_lanes(b, lanes);
  return bias.defined() ? at::baddbmm(bias.unsqueeze(1), left, right) : at::bmm(left, right);
}

Tensor fastest_product(const Tensor& a, const Tensor& b, const Tensor& bias) {
  return kernels::has_fast_product(a) && kernels::product_pays(a, b) ? kernels::product(a, b, bias)
                                                                     : portable_product(a, b, bias);
}

Tensor as_rows(const Tensor& lanes) {
  if (lanes.dim() == 3) return lanes;
  return lanes.dim() == 2 ? lanes.unsqueeze(1) : lanes.flatten(1, -2);
}

std::optional<Tensor> regular_linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const auto suits = [&](const Tensor& other) {
    return other.scalar_type() == x.scalar_type() && other.device() == x.device();
  };
  const bool regular =
      x.is_floating_point() && x.itemsize() > 1 && x.dim() >= 1 && weight.dim() == 2 &&
      suits(weight) && x.sym_size(-1) == weight.sym_size(1) &&
      (!bias.defined() || (suits(bias) && bias.sym_sizes() == weight.sym_sizes().slice(0, 1)));
  if (!regular) return std::nullopt;
  return forward(x, weight, bias)[0];
}

Tensor lane_products(const Tensor& a, const Tensor& b) {
  return forward.call({a, b.transpose(1, 2), IValue()}, /*in_lanes=*/true)[0];
}

std::optional<Tensor> known_zeros(const Tensor& a, const Tensor& b, c10::SymIntArrayRef sizes) {
  if (!is_known_zero(a) && !is_known_zero(b)) return std::nullopt;
  // Batched as the product would be, since a tangent may be written in place later.
  return (a.new_zeros({}) + b.new_zeros({})).new_zeros_symint(sizes);
}

RULES(rules) { rules.rewrite<linear>("linear"); }

}  // namespace batchrules
