// Normalisation layers, caught above autograd. Under torch.func.grad, PyTorch differentiates group
// norm and RMS norm through dozens of operators and never reaches a backward operator.
#include <cfloat>

#include "batchrules/core/rules.h"
#include "batchrules/forward/channel_norm.h"
#include "batchrules/forward/normalise.h"
#include "batchrules/forward/row_norm.h"

namespace batchrules {
namespace {

Tensor layer(const Tensor& x, const Shape& row, const Tensor& weight, const Tensor& bias,
             double eps) {
  return row_norm(x, row, weight, bias, true, eps)[0];
}

std::optional<Tensor> rms(const Tensor& x, const Shape& row, const Tensor& weight,
                          std::optional<double> eps) {
  if (x.is_complex() || (weight.defined() && weight.is_complex())) return std::nullopt;
  const double least = x.scalar_type() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  return row_norm(x, row, weight, {}, false, eps.value_or(least))[0];
}

Tensor group(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
             double eps) {
  if (x.sym_numel() == 0) Call::current().probe();  // Releases differ in which sizes may be 0.
  return group_norm(x, groups, weight, bias, eps)[0];
}

template <auto norm>
std::optional<Tensor> tracked(const Tensor& x, const Tensor& weight, const Tensor& bias,
                              const Tensor& mean, const Tensor& variance, bool training,
                              double momentum, double eps) {
  if (x.dim() < 2 && x.sym_numel() == 0) return std::nullopt;  // PyTorch accepts it.
  return norm(x, weight, bias, {mean, variance, training, momentum}, eps)[0];
}

}  // namespace

RULES(rules) {
  rules.rewrite<layer>("layer_norm");
  rules.rewrite<rms>("rms_norm");
  rules.rewrite<group>("group_norm");
  rules.rewrite<tracked<batch_norm>>("batch_norm");
  rules.rewrite<tracked<instance_norm>>("instance_norm");
}

}  // namespace batchrules
