#include "batchrules/backward/row_norm.h"

#include "batchrules/backward/normalise.h"
#include "batchrules/core/rules.h"
#include "batchrules/forward/row_norm.h"
#include "batchrules/kernels/norm.h"

namespace batchrules {
namespace {

// [L, *rows, *row] -> the gradients of x, and [L, *row] of the weight and the bias.
Tensors by_formula(const Tensor& grad, const Tensor& x, const Statistics& statistics,
                   const Tensor& weight, int64_t dims, Mask wanted) {
  const ScalarType wide = statistics_dtype(x);
  const Dims rows = dim_range(1, x.dim() - dims), row = dim_range(x.dim() - dims, x.dim());
  const Tensor normal = has(wanted, 0) || has(wanted, 1) ? standardise(x, statistics) : Tensor();
  Tensors grads(3);
  if (has(wanted, 0)) {
    const Tensor scaled = scale_and_shift(cast(grad, wide), over_rows(weight, x.dim()), {});
    grads[0] = cast(pull_back_standardise(scaled, normal, statistics, row), x.scalar_type());
  }
  if (has(wanted, 1)) grads[1] = sum_over(grad * normal, rows, wide);
  if (has(wanted, 2)) grads[2] = sum_over(grad, rows, wide);
  return grads;
}

Statistics widened(const Tensor& x, const Tensor& mean, const Tensor& rstd) {
  return {cast(mean, statistics_dtype(x)), cast(rstd, statistics_dtype(x)), {}};
}

Tensors primitive(const Tensor& grad, const Tensor& x, const Tensor& mean, const Tensor& rstd,
                  const Tensor& weight, int64_t dims, Mask wanted) {
  const auto statistics = tied_to(x, widened(x, mean, rstd), dim_range(x.dim() - dims, x.dim()));
  return by_formula(grad, x, statistics, weight, dims, wanted);
}

// PyTorch's kernel sums parameter gradients over all rows, so it serves for the input's alone.
Tensors portable(const Tensor& grad, const Tensor& x, const Tensor& mean, const Tensor& rstd,
                 const Tensor& weight, int64_t dims, Mask wanted) {
  const Statistics statistics = widened(x, mean, rstd);
  const bool native = mean.defined() && has(wanted, 0);
  Tensors grads = by_formula(grad, x, statistics, weight, dims, native ? wanted & ~1 : wanted);
  if (!native) return grads;

  const ScalarType dtype = kernel_dtype(x);
  const SymInt lanes = count_lanes({grad, x, mean, rstd, weight});
  const auto dense = [&](const Tensor& each) { return expand_lanes(each, lanes).contiguous(); };
  const bool shared = count_lanes(weight) == 1;
  const Tensor scaled = shared ? grad : grad * over_rows(weight, x.dim());
  const Tensor grad_x = std::get<0>(at::native_layer_norm_backward_symint(
      dense(cast(scaled, dtype)), dense(cast(x, dtype)), x.sym_sizes().slice(x.dim() - dims),
      dense(statistics.mean), dense(statistics.rstd),
      shared ? cast(one_lane(weight), dtype) : Tensor(), {}, {true, false, false}));
  grads[0] = cast(grad_x, x.scalar_type());
  return grads;
}

const Fused fused(
    {.name = "row_norm_backward",
     .arguments =
         "Tensor grad, Tensor x, Tensor? mean, Tensor rstd, Tensor? weight, int dims, int wanted",
     .outputs = 3,
     .kernel = Fused::typed<kernels::row_norm_backward>,
     .portable = Fused::typed<portable>,
     .primitive = Fused::typed<primitive>});

// PyTorch's kernels trust the sizes of these arguments, so the checks cannot be left to a probe.
Tensors checked(const Tensor& grad, const Tensor& x, const Shape& row, const Tensor& mean,
                const Tensor& rstd, const Tensor& weight, const Tensor& bias, Mask wanted) {
  const int64_t dims = std::ssize(row);
  RULE_CHECK(dims > 0 && ends_with(x, row), "the input does not end in the normalised shape");
  RULE_CHECK(grad.sym_sizes() == x.sym_sizes(), "the gradient does not have the input's shape");
  for (const auto& parameter : {weight, bias}) {
    RULE_CHECK(!parameter.defined() || (parameter.dim() == dims && ends_with(parameter, row)),
               "a parameter does not have the normalised shape");
  }
  Shape sizes = x.sym_sizes().vec();
  std::fill(sizes.end() - dims, sizes.end(), 1);
  const auto one_a_row = [&](const Tensor& statistic) {
    if (!statistic.defined()) return statistic;
    RULE_CHECK(statistic.sym_numel() == product(sizes), "expected one saved statistic a row");
    return statistic.reshape_symint(sizes);
  };
  const Tensor means = one_a_row(mean), rstds = one_a_row(rstd);
  RULE_CHECK(grad.scalar_type() == x.scalar_type(), "the gradient does not have the input's dtype");
  expect_norm_dtypes(x, {weight, bias});
  return fused(grad, x, means, rstds, weight, dims, wanted);
}

std::tuple<Tensor, Tensor, Tensor> native_layer_norm_backward(
    const Tensor& grad, const Tensor& x, const Shape& row, const Tensor& mean, const Tensor& rstd,
    const Tensor& weight, const Tensor& bias, std::array<bool, 3> wanted) {
  RULE_CHECK((!wanted[1] || weight.defined()) && (!wanted[2] || bias.defined()),
             "output_mask asks for the gradient of an absent parameter");
  return three(
      with_native_dtypes(x, checked(grad, x, row, mean, rstd, weight, bias, to_mask(wanted))));
}

std::tuple<Tensor, Tensor> fused_rms_norm_backward(const Tensor& grad, const Tensor& x,
                                                   const Shape& row, const Tensor& rstd,
                                                   const Tensor& weight,
                                                   std::array<bool, 2> wanted) {
  wanted[1] = wanted[1] && weight.defined();
  const Tensors grads = checked(grad, x, row, {}, rstd, weight, {}, to_mask(wanted));
  return {grads[0], wanted[1] ? cast(grads[1], weight.scalar_type()) : Tensor()};
}

}  // namespace

Tensors row_norm_derivative(const Saved& saved) {
  return saved.call(fused, saved.grads[0], saved.inputs[0], saved.outputs[1], saved.outputs[2],
                    saved.inputs[1], saved.options[0], saved.needs);
}

RULES(rules) {
  rules.decompose<native_layer_norm_backward>("native_layer_norm_backward");
  rules.rewrite<native_layer_norm_backward>("native_layer_norm_backward");  // For its derivative.
  rules.decompose<fused_rms_norm_backward>("_fused_rms_norm_backward");
}

}  // namespace batchrules
