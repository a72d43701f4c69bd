// Layer norm and RMS norm, which normalise the last dimensions. Both are caught above autograd:
// under torch.func.grad, PyTorch differentiates RMS norm through dozens of operators.
#include <cfloat>

#include "batchrules/core/devices.h"
#include "batchrules/core/result_layout.h"
#include "batchrules/core/rules.h"
#include "batchrules/kernels/norm.h"
#include "batchrules/layers/norm_changes.h"

namespace batchrules {
namespace {

// The tensor has at least the row's dimensions, and its last ones have the row's sizes.
bool ends_with(const Tensor& tensor, const Shape& row) {
  const int64_t leading = tensor.dim() - std::ssize(row);
  return leading >= 0 && tensor.sym_sizes().slice(leading) == c10::SymIntArrayRef(row);
}

// A parameter [L, *row] -> [L, 1, ..., *row], with `rank` dimensions.
Tensor over_rows(const Tensor& parameter, int64_t rank) {
  return parameter.defined() ? Batched::first(parameter).aligned(rank - 1) : parameter;
}

Tensors primitive(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t dims,
                  bool centred, double eps) {
  const Statistics statistics = statistics_of(x, dim_range(x.dim() - dims, x.dim()), centred, eps);
  const Tensor y = scale_and_shift(standardise(x, statistics), over_rows(weight, x.dim()),
                                   over_rows(bias, x.dim()));
  return {cast(y, x.scalar_type()), statistics.mean, statistics.rstd};
}

// RMS norm's operators take the shape of a row in plain integers.
Dims fixed_row(const Tensor& x, int64_t dims) {
  Dims row;
  for (const auto& size : x.sym_sizes().slice(x.dim() - dims)) {
    row.push_back(size.guard_int(__FILE__, __LINE__));
  }
  return row;
}

// PyTorch's kernels take x and the parameters in one dtype.
ScalarType common_dtype(const Tensor& x, const Tensor& weight) {
  const bool mixed = weight.defined() && weight.scalar_type() != x.scalar_type();
  return mixed ? statistics_dtype(x) : kernel_dtype(x);
}

// Lanes are more rows. Only parameters that differ by lane need a second pass.
Tensors portable(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t dims,
                 bool centred, double eps) {
  if (!centred && x.sym_numel() == 0) return primitive(x, weight, bias, dims, centred, eps);
  const ScalarType dtype = common_dtype(x, weight), wide = statistics_dtype(x);
  const bool shared = count_lanes({weight, bias}) == 1;
  const auto in_kernel = [&](const Tensor& parameter) {
    return shared && parameter.defined() ? std::optional(cast(one_lane(parameter), dtype))
                                         : std::nullopt;
  };
  Tensor y, mean, rstd;
  if (centred) {
    std::tie(y, mean, rstd) =
        at::native_layer_norm_symint(cast(x, dtype), x.sym_sizes().slice(x.dim() - dims),
                                     in_kernel(weight), in_kernel(bias), eps);
  } else {
    std::tie(y, rstd) =
        at::_fused_rms_norm(cast(x, dtype), fixed_row(x, dims), in_kernel(weight), eps);
  }
  if (!shared) y = scale_and_shift(y, over_rows(weight, x.dim()), over_rows(bias, x.dim()));
  return {cast(y, x.scalar_type()), cast(mean, wide), cast(rstd, wide)};
}

// [L, *rows, *row] -> the gradients of x, and [L, *row] of the weight and the bias.
Affine<> by_formula(const Tensor& grad, const Tensor& x, const Statistics& statistics,
                    const Tensor& weight, int64_t dims, Affine<bool> wanted) {
  const ScalarType wide = statistics_dtype(x);
  const Dims rows = dim_range(1, x.dim() - dims), row = dim_range(x.dim() - dims, x.dim());
  const Tensor normal = wanted.x || wanted.weight ? standardise(x, statistics) : Tensor();
  Affine<> grads;
  if (wanted.x) {
    const Tensor scaled = scale_and_shift(cast(grad, wide), over_rows(weight, x.dim()), {});
    grads.x = cast(pull_back_standardise(scaled, normal, statistics, row), x.scalar_type());
  }
  if (wanted.weight) grads.weight = sum_over(grad * normal, rows, wide);
  if (wanted.bias) grads.bias = sum_over(grad, rows, wide);
  return grads;
}

Statistics widened(const Tensor& x, const Tensor& mean, const Tensor& rstd) {
  return {cast(mean, statistics_dtype(x)), cast(rstd, statistics_dtype(x)), {}};
}

Affine<> primitive_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                            const Tensor& rstd, const Tensor& weight, int64_t dims,
                            Affine<bool> wanted) {
  const auto statistics = tied_to(x, widened(x, mean, rstd), dim_range(x.dim() - dims, x.dim()));
  return by_formula(grad, x, statistics, weight, dims, wanted);
}

// In one pass, and rounded to the dtype of x, as the layer's output is. A card would spend up to a
// tenth of a transformer's step on wider copies.
Tensor standardise_in_kind(const Tensor& x, const Statistics& statistics) {
  const auto &mean = statistics.mean, &rstd = statistics.rstd;
  if (x.scalar_type() == rstd.scalar_type()) {
    return mean.defined() ? at::addcmul((mean * rstd).neg_(), x, rstd) : x * rstd;
  }
  Tensor normal = at::empty_like(expand_lanes(x, count_lanes({x, mean, rstd})));
  return mean.defined() ? at::addcmul_out(normal, (mean * rstd).neg_(), x, rstd)
                        : at::mul_out(normal, x, rstd);
}

// PyTorch's kernel sums parameter gradients over all rows, so it serves for the input's alone.
Affine<> portable_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                           const Tensor& rstd, const Tensor& weight, int64_t dims,
                           Affine<bool> wanted) {
  const Statistics statistics = widened(x, mean, rstd);
  const bool native =
      wanted.x &&
      (mean.defined() || (x.sym_numel() != 0 && has_kernel("aten::_fused_rms_norm_backward", x)));
  wanted.x &= !native;
  // float16 could overflow in the product with the gradient.
  const bool in_kind = wanted.weight && !wanted.x &&
                       (x.scalar_type() == at::kBFloat16 || (!x.is_cpu() && x.itemsize() > 2));
  wanted.weight &= !in_kind;
  Affine<> grads = by_formula(grad, x, statistics, weight, dims, wanted);
  if (in_kind) {
    grads.weight = sum_over(grad * standardise_in_kind(x, statistics), dim_range(1, x.dim() - dims),
                            statistics_dtype(x));
  }
  if (!native) return grads;

  const ScalarType dtype = common_dtype(x, weight);
  const SymInt lanes = count_lanes({grad, x, mean, rstd, weight});
  const auto dense = [&](const Tensor& each) { return expand_lanes(each, lanes).contiguous(); };
  const bool shared = count_lanes(weight) == 1;
  const Tensor scaled = shared ? grad : grad * over_rows(weight, x.dim());
  const Tensor seed = dense(cast(scaled, dtype)), input = dense(cast(x, dtype)),
               scale = shared ? cast(one_lane(weight), dtype) : Tensor();
  const Tensor grad_x =
      mean.defined()
          ? std::get<0>(at::native_layer_norm_backward_symint(
                seed, input, x.sym_sizes().slice(x.dim() - dims), dense(statistics.mean),
                dense(statistics.rstd), scale, {}, {true, false, false}))
          : std::get<0>(at::_fused_rms_norm_backward(seed, input, fixed_row(x, dims),
                                                     dense(statistics.rstd), scale, {true, false}));
  grads.x = cast(grad_x, x.scalar_type());
  return grads;
}

template <bool differentiable>
NormChanges<> changes_of(const NormPullback<>& at, const Affine<>& change, int64_t dims,
                         NormChanges<bool> wanted) {
  const int64_t rank = at.x.dim();
  const Dims row = dim_range(rank - dims, rank);
  const Statistics saved = widened(at.x, at.mean, at.rstd);
  NormChanges<> results = changes_by_formula(
      at.grad, at.x, differentiable ? tied_to(at.x, saved, row) : saved, over_rows(at.weight, rank),
      {change.x, over_rows(change.weight, rank), over_rows(change.bias, rank)}, row, wanted);
  if (wanted.weight)
    results.weight = sum_over(results.weight, dim_range(1, rank - dims), statistics_dtype(at.x));
  return results;
}

const std::string kChangesArguments = c10::str(kNormChangesTensors, ", int dims, int wanted");

const Fused changes({.name = "row_norm_changes",
                     .arguments = kChangesArguments.c_str(),
                     .outputs = 3,
                     .kernel = Fused::typed<kernels::row_norm_changes>,
                     .portable = Fused::typed<changes_of<false>>,
                     .primitive = Fused::typed<changes_of<true>>});

const Fused backward(
    {.name = "row_norm_backward",
     .arguments =
         "Tensor grad, Tensor x, Tensor? mean, Tensor rstd, Tensor? weight, int dims, int wanted",
     .outputs = 3,
     .kernel = Fused::typed<kernels::row_norm_backward>,
     .portable = Fused::typed<portable_backward>,
     .primitive = Fused::typed<primitive_backward>,
     .derivative = [](const Context& saved) { return norm_backward_derivative(saved, changes); },
     .tangent = [](const Context& saved) { return norm_backward_tangent(saved, changes); }});

Tensors derivative(const Saved<Affine, Normalised>& saved) {
  const Tensor x = cut_off_unless(saved.needs.x || saved.needs.weight, saved.inputs.x);
  return saved.call(backward, saved.grads.y, x, saved.outputs.mean, saved.outputs.rstd,
                    saved.inputs.weight, saved.option<int64_t>("dims"), saved.needs);
}

Tensors tangent(const Saved<Affine, Normalised>& saved) {
  const bool reads_x = saved.tangents.x.defined() || saved.tangents.weight.defined();
  const NormPullback<> at{{},
                          kept_apart(cut_off_unless(reads_x, saved.inputs.x), saved),
                          saved.outputs.mean,
                          saved.outputs.rstd,
                          saved.inputs.weight};
  const Affine<> change{kept_apart(saved.tangents.x, saved), saved.tangents.weight,
                        saved.tangents.bias};
  return {saved.call(changes, at, change, saved.option<int64_t>("dims"),
                     NormChanges<bool>{.y = true})[0]};
}

Affine<bool> keeps(Affine<bool> needs) { return {.x = true, .weight = needs.x}; }

const Fused forward(
    {.name = "row_norm",
     .arguments = "Tensor x, Tensor? weight, Tensor? bias, int dims, bool centred, float eps",
     .outputs = 3,
     .differentiable = 1,
     .kernel = Fused::typed<kernels::row_norm>,
     .portable = Fused::typed<portable>,
     .primitive = Fused::typed<primitive>,
     .derivative = Fused::derived<derivative>,
     .tangent = Fused::derived<tangent>,
     .keeps_inputs = Fused::kept<keeps>,
     .keeps_outputs = mask_of(Normalised<bool>{.mean = true, .rstd = true})});

// Checks one sample's arguments. RMS norm has no mean.
Normalised<> row_norm(const Tensor& x, const Shape& row, const Tensor& weight, const Tensor& bias,
                      bool centred, double eps) {
  const int64_t dims = std::ssize(row);
  RULE_EXPECT(dims > 0 && ends_with(x, row), "the input does not end in the normalised shape");
  for (const auto& parameter : {weight, bias}) {
    RULE_EXPECT(!parameter.defined() || (parameter.dim() == dims && ends_with(parameter, row)),
                "a parameter does not have the normalised shape");
  }
  expect_norm_dtypes(x, {centred ? weight : Tensor(), bias});  // RMS norm promotes its weight.
  return named<Normalised>(forward(x, weight, bias, dims, centred, eps));
}

Tensor layer_norm(const Tensor& x, const Shape& row, const Tensor& weight, const Tensor& bias,
                  double eps) {
  return row_norm(x, row, weight, bias, true, eps).y;
}

std::optional<Tensor> rms_norm(const Tensor& x, const Shape& row, const Tensor& weight,
                               std::optional<double> eps) {
  if (x.is_complex() || (weight.defined() && weight.is_complex())) return std::nullopt;
  const double least = x.scalar_type() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  // PyTorch's formula keeps x itself only for x's own gradient, and not if it has to widen it.
  // Plain autograd, which is bit 0, may ask for the weight's gradient alone.
  const uint64_t kept =
      x.itemsize() < 4 ? 0 : recording_levels(x) & ~(recording_levels(weight) & 1);
  const bool copied = (recording_levels({x, weight}) & ~kept) != 0 && x.is_cpu();
  const Tensor y = row_norm(copied ? x.clone() : x, row, weight, {}, false, eps.value_or(least)).y;
  return x.is_cpu() ? in_format(y, x.suggest_memory_format()) : y;
}

Normalised<> native_layer_norm(const Tensor& x, const Shape& row, const Tensor& weight,
                               const Tensor& bias, double eps) {
  return with_native_dtypes(x, row_norm(x, row, weight, bias, true, eps));
}

// PyTorch's kernels trust the sizes of these arguments, so the checks cannot be left to a probe.
Affine<> checked(const Tensor& grad, const Tensor& x, const Shape& row, const Tensor& mean,
                 const Tensor& rstd, const Tensor& weight, const Tensor& bias,
                 Affine<bool> wanted) {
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
  return named<Affine>(backward(grad, x, means, rstds, weight, dims, wanted));
}

Affine<> native_layer_norm_backward(const Tensor& grad, const Tensor& x, const Shape& row,
                                    const Tensor& mean, const Tensor& rstd, const Tensor& weight,
                                    const Tensor& bias, Affine<bool> wanted) {
  RULE_CHECK((!wanted.weight || weight.defined()) && (!wanted.bias || bias.defined()),
             "output_mask asks for the gradient of an absent parameter");
  return with_native_dtypes(x, checked(grad, x, row, mean, rstd, weight, bias, wanted));
}

Affine<> fused_rms_norm_backward(const Tensor& grad, const Tensor& x, const Shape& row,
                                 const Tensor& rstd, const Tensor& weight, Affine<bool> wanted) {
  wanted.weight = wanted.weight && weight.defined();
  const Affine<> grads = checked(grad, x, row, {}, rstd, weight, {}, wanted);
  return {grads.x, wanted.weight ? cast(grads.weight, weight.scalar_type()) : Tensor()};
}

}  // namespace

RULES(rules) {
  rules.rewrite<layer_norm>("layer_norm");
  rules.rewrite<rms_norm>("rms_norm");
  rules.decompose<native_layer_norm>("native_layer_norm");
  rules.decompose<native_layer_norm_backward>("native_layer_norm_backward");
  rules.rewrite<native_layer_norm_backward>("native_layer_norm_backward");  // For its derivative.
  rules.decompose<fused_rms_norm_backward>("_fused_rms_norm_backward");
}

}  // namespace batchrules
