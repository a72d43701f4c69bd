// The rules of PyTorch's low-level group and batch norm operators, which direct calls and compiled
// graphs reach.
#include "batchrules/core/rules.h"
#include "batchrules/forward/channel_norm.h"
#include "batchrules/forward/normalise.h"

namespace batchrules {
namespace {

using Three = std::tuple<Tensor, Tensor, Tensor>;

std::optional<Three> native_group_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                       SymInt batch, SymInt channels, SymInt size, int64_t groups,
                                       double eps) {
  RULE_EXPECT(x.sym_numel() == batch * channels * size, "the input is not of size N * C * HxW");
  if (x.sym_numel() == 0) return std::nullopt;
  Tensors results =
      group_norm(x.reshape_symint({batch, channels, size}), groups, weight, bias, eps);
  results[0] = results[0].reshape_symint(x.sym_sizes());
  // Here the statistics are differentiable too.
  if (current_level() > 1 || innermost_value(x).requires_grad()) {
    const Tensor rows = x.reshape_symint({batch, groups, channels / groups * size});
    const Statistics statistics = statistics_of(rows, {2}, true, eps);
    results[1] = statistics.mean.squeeze(2);
    results[2] = statistics.rstd.squeeze(2);
  }
  return three(with_native_dtypes(x, results));
}

Three native_batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const Tensor& mean, const Tensor& variance, bool training, double momentum,
                        double eps) {
  RULE_EXPECT(!training || x.sym_numel() != 0, "the input has no elements");
  Tensors results = batch_norm(x, weight, bias, {mean, variance, training, momentum}, eps);
  if (!training && x.is_cpu()) {  // There, nothing is saved in eval mode.
    for (const int i : {1, 2}) results[i] = at::empty({0}, results[i].options());
  }
  return three(with_native_dtypes(x, results));
}

Three without_statistics(const Tensor& x, const Tensor& weight, const Tensor& bias, bool training,
                         double momentum, double eps) {
  return native_batch_norm(x, weight, bias, {}, {}, training, momentum, eps);
}

template <bool training>
Three in_mode(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& mean,
              const Tensor& variance, double momentum, double eps) {
  return native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps);
}

// The fourth result is cuDNN's workspace, which the rules do not use.
template <bool training>
auto with_workspace(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& mean,
                    const Tensor& variance, double momentum, double eps) {
  const Tensor workspace = at::empty({0}, x.options().dtype(at::kByte));
  return std::tuple_cat(in_mode<training>(x, weight, bias, mean, variance, momentum, eps),
                        std::tuple(workspace));
}

// Returns updated copies, so each sample gets its own even of shared statistics.
auto functional(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& mean,
                const Tensor& variance, bool training, double momentum, double eps) {
  const auto copy = [&](const Tensor& buffer) {
    return x.new_zeros_symint(buffer.sym_sizes(), buffer.options()) + buffer;
  };
  const Tensor new_mean = copy(mean), new_variance = copy(variance);
  return std::tuple_cat(
      native_batch_norm(x, weight, bias, new_mean, new_variance, training, momentum, eps),
      std::tuple(new_mean, new_variance));
}

}  // namespace

RULES(rules) {
  rules.decompose<native_group_norm>("native_group_norm");
  rules.decompose<native_batch_norm>("native_batch_norm", "_native_batch_norm_legit");
  rules.decompose<without_statistics>("_native_batch_norm_legit.no_stats");
  rules.decompose<in_mode<false>>("_native_batch_norm_legit_no_training");
  rules.decompose<functional>("_native_batch_norm_legit_functional");
  rules.decompose<with_workspace<true>>("_batch_norm_with_update");
  rules.decompose<with_workspace<false>>("_batch_norm_no_update");
}

}  // namespace batchrules
