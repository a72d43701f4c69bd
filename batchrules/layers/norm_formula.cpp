#include "batchrules/layers/norm_formula.h"

#include <ATen/OpMathType.h>

namespace batchrules {

Statistics statistics_of(const Tensor& x, const Dims& dims, bool centred, double eps) {
  const Tensor wide = cast(x, statistics_dtype(x));
  const Tensor mean = centred ? wide.mean(dims, true) : Tensor();
  const Tensor variance = (centred ? wide - mean : wide).square().mean(dims, true);
  return {mean, (variance + eps).rsqrt(), variance};
}

Tensor standardise(const Tensor& x, const Statistics& statistics) {
  const Tensor wide = cast(x, statistics.rstd.scalar_type());
  return (statistics.mean.defined() ? wide - statistics.mean : wide) * statistics.rstd;
}

Tensor scale_and_shift(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (weight.defined() && bias.defined()) return at::addcmul(bias, x, weight);
  return weight.defined() ? x * weight : bias.defined() ? x + bias : x;
}

Statistics tied_to(const Tensor& x, const Statistics& saved, const Dims& dims) {
  const auto change = [](const Tensor& value) { return value - value.detach(); };  // Zero.
  const Statistics fresh = statistics_of(x, dims, saved.mean.defined(), 1);
  const Tensor rstd = saved.rstd.detach();
  return {saved.mean.defined() ? saved.mean.detach() + change(fresh.mean) : Tensor(),
          rstd * (1 + rstd.square() * change(fresh.variance)).rsqrt(),
          {}};
}

Tensor centred_like(const Tensor& change, const Statistics& statistics, const Dims& dims) {
  return statistics.mean.defined() ? change - change.mean(dims, true) : change;
}

Tensor pull_back_standardise(const Tensor& grad, const Tensor& normal, const Statistics& statistics,
                             const Dims& dims) {
  const Tensor offset = centred_like(grad, statistics, dims);
  return at::addcmul(offset, normal, (offset * normal).mean(dims, true), -1) * statistics.rstd;
}

ScalarType statistics_dtype(const Tensor& x) { return at::toOpMathType(x.scalar_type()); }

ScalarType kernel_dtype(const Tensor& x) {
  return x.is_cpu() ? statistics_dtype(x) : x.scalar_type();
}

void expect_norm_dtypes(const Tensor& x, at::TensorList parameters, bool batch_norm) {
  const ScalarType dtype = x.scalar_type();
  RULE_EXPECT(
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf,
      "cannot normalise ", dtype);
  const auto all_are = [&](ScalarType wanted) {
    return std::all_of(parameters.begin(), parameters.end(), [&](const Tensor& each) {
      return !each.defined() || (each.scalar_type() == wanted && each.device() == x.device());
    });
  };
  const bool mixes = batch_norm || x.is_cpu();
  if (!all_are(dtype) && !(mixes && all_are(statistics_dtype(x)))) Call::current().probe();
}

Tensors in_native_dtypes(const Tensor& x, Tensors results) {
  if (x.scalar_type() == statistics_dtype(x)) return results;
  const Stack sample = Call::current().probe();
  for (size_t i = 0; i < std::min(results.size(), sample.size()); ++i) {
    if (sample[i].isTensor() && sample[i].toTensor().defined()) {
      results[i] = cast(results[i], sample[i].toTensor().scalar_type());
    }
  }
  return results;
}

}  // namespace batchrules
