#include "batchrules/backward/normalise.h"

namespace batchrules {

Statistics tied_to(const Tensor& x, const Statistics& saved, const Dims& dims) {
  const auto change = [](const Tensor& value) { return value - value.detach(); };  // Zero.
  const Statistics fresh = statistics_of(x, dims, saved.mean.defined(), 1);
  const Tensor rstd = saved.rstd.detach();
  return {saved.mean.defined() ? saved.mean.detach() + change(fresh.mean) : Tensor(),
          rstd * (1 + rstd.square() * change(fresh.variance)).rsqrt(),
          {}};
}

Tensor pull_back_standardise(const Tensor& grad, const Tensor& normal, const Statistics& statistics,
                             const Dims& dims) {
  const Tensor along = at::addcmul(grad, normal, (grad * normal).mean(dims, true), -1);
  return (statistics.mean.defined() ? along - grad.mean(dims, true) : along) * statistics.rstd;
}

}  // namespace batchrules
