#include "batchrules/forward/row_norm.h"

#include "batchrules/backward/row_norm.h"
#include "batchrules/core/rules.h"
#include "batchrules/forward/normalise.h"
#include "batchrules/kernels/norm.h"

namespace batchrules {
namespace {

Tensors primitive(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t dims,
                  bool centred, double eps) {
  const Statistics statistics = statistics_of(x, dim_range(x.dim() - dims, x.dim()), centred, eps);
  const Tensor y = scale_and_shift(standardise(x, statistics), over_rows(weight, x.dim()),
                                   over_rows(bias, x.dim()));
  return {cast(y, x.scalar_type()), statistics.mean, statistics.rstd};
}

// Lanes are more rows. Only parameters that differ by lane need a second pass.
Tensors portable(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t dims,
                 bool centred, double eps) {
  if (!centred) return primitive(x, weight, bias, dims, centred, eps);
  const ScalarType dtype = kernel_dtype(x), wide = statistics_dtype(x);
  const bool shared = count_lanes({weight, bias}) == 1;
  const auto in_kernel = [&](const Tensor& parameter) {
    return shared ? cast(one_lane(parameter), dtype) : Tensor();
  };
  auto [y, mean, rstd] = at::native_layer_norm_symint(
      cast(x, dtype), x.sym_sizes().slice(x.dim() - dims), in_kernel(weight), in_kernel(bias), eps);
  if (!shared) y = scale_and_shift(y, over_rows(weight, x.dim()), over_rows(bias, x.dim()));
  return {cast(y, x.scalar_type()), cast(mean, wide), cast(rstd, wide)};
}

const Fused fused(
    {.name = "row_norm",
     .arguments = "Tensor x, Tensor? weight, Tensor? bias, int dims, bool centred, float eps",
     .outputs = 3,
     .differentiable = 1,
     .kernel = Fused::typed<kernels::row_norm>,
     .portable = Fused::typed<portable>,
     .primitive = Fused::typed<primitive>,
     .derivative = row_norm_derivative,
     .keeps_inputs = [](Mask) -> Mask { return 0b011; },
     .keeps_outputs = 0b110});

std::tuple<Tensor, Tensor, Tensor> native_layer_norm(const Tensor& x, const Shape& row,
                                                     const Tensor& weight, const Tensor& bias,
                                                     double eps) {
  return three(with_native_dtypes(x, row_norm(x, row, weight, bias, true, eps)));
}

}  // namespace

Tensors row_norm(const Tensor& x, const Shape& row, const Tensor& weight, const Tensor& bias,
                 bool centred, double eps) {
  const int64_t dims = std::ssize(row);
  RULE_EXPECT(dims > 0 && ends_with(x, row), "the input does not end in the normalised shape");
  for (const auto& parameter : {weight, bias}) {
    RULE_EXPECT(!parameter.defined() || (parameter.dim() == dims && ends_with(parameter, row)),
                "a parameter does not have the normalised shape");
  }
  expect_norm_dtypes(x, {centred ? weight : Tensor(), bias});  // RMS norm promotes its weight.
  return fused(x, weight, bias, dims, centred, eps);
}

bool ends_with(const Tensor& tensor, const Shape& row) {
  const int64_t leading = tensor.dim() - std::ssize(row);
  return leading >= 0 && tensor.sym_sizes().slice(leading) == c10::SymIntArrayRef(row);
}

Tensor over_rows(const Tensor& parameter, int64_t rank) {
  return parameter.defined() ? Batched::first(parameter).aligned(rank - 1) : parameter;
}

RULES(rules) { rules.decompose<native_layer_norm>("native_layer_norm"); }

}  // namespace batchrules
