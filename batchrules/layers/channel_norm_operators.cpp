// PyTorch's operators for group, instance and batch norm: one sample's checks, and the running
// statistics. The layers are caught above autograd, where PyTorch would differentiate group norm
// through dozens of operators. Direct calls and compiled graphs reach the native ones.
#include "batchrules/core/result_layout.h"
#include "batchrules/core/rules.h"
#include "batchrules/layers/channel_norm.h"
#include "batchrules/layers/channel_norm_views.h"

namespace batchrules {
namespace {

struct Running {
  Tensor mean, variance;
  bool training;  // Whether x gives the statistics, and these are only updated.
  double momentum;
};

// Batch norm counts a parameter's elements and ignores its shape.
Tensor one_a_channel(const Tensor& x, const Tensor& values) {
  if (!values.defined()) return values;
  RULE_CHECK(values.sym_numel() == x.sym_size(1), "expected one value for each of ", x.sym_size(1),
             " channels, but a parameter or running statistic has ", values.sym_numel());
  return values.dim() == 1 ? values : values.flatten();
}

// The statistics of x are [N, C] for instance norm and [C] for batch norm.
void update(const Running& running, const Tensor& x, Tensor mean, Tensor variance, bool by_image) {
  const at::NoGradGuard no_grad;
  // Batched parameters alone make the operator's statistics batched, though they are all equal.
  if (batch_levels(mean) != batch_levels(x)) {
    const Tensor lane = x.detach().unsqueeze(0);
    const Grouping view(lane, by_image ? x.size(1) : 0);
    const Statistics again = statistics_of(view.images(lane), view.reduced(), true, 1);
    mean = again.mean.reshape_symint(mean.sym_sizes());
    variance = again.variance.reshape_symint(mean.sym_sizes());
  }
  const SymInt count = x.sym_numel() / mean.sym_numel();
  const auto move = [&](const Tensor& buffer, const Tensor& value) {
    const Tensor target = (by_image ? value.mean(0) : value).reshape_symint(buffer.sym_sizes());
    // A grad transform refuses writes to a captured tensor, but not to an alias of it.
    at::alias(buffer).copy_(
        at::add(target * running.momentum, buffer.detach(), 1 - running.momentum));
  };
  move(running.mean, mean);
  move(running.variance, variance * count / (count - 1));
}

Normalised<> with_running(const Tensor& x, const Tensor& weight, const Tensor& bias,
                          const Running& running, double eps, bool by_image) {
  RULE_CHECK(x.dim() >= 2, "expected an input of shape [N, C, ...], but it has ", x.dim(),
             " dimensions");
  const Tensor scale = one_a_channel(x, weight), shift = one_a_channel(x, bias);
  const Tensor mean = one_a_channel(x, running.mean), variance = one_a_channel(x, running.variance);
  RULE_EXPECT(mean.defined() == variance.defined(), "expected both running statistics or neither");
  RULE_CHECK(running.training || mean.defined(), "running_mean must be defined in evaluation mode");
  expect_norm_dtypes(x, {scale, shift, mean, variance}, /*batch_norm=*/true);
  for (const auto& buffer : {mean, variance}) {
    RULE_CHECK(!buffer.defined() || !buffer.requires_grad() || !at::GradMode::is_enabled(),
               "not differentiable with respect to the running statistics");
  }
  if (!running.training) return channel_norm({x, scale, shift, mean, variance}, 0, eps);

  RULE_CHECK(
      !mean.defined() || (batch_levels(x) & ~(batch_levels(mean) & batch_levels(variance))) == 0,
      "every sample of this vmap would write the same running_mean and running_var in place. Batch "
      "them too, or "
      "use eval mode, track_running_stats=False or batchrules.per_sample_grad.");
  const int64_t groups = by_image ? x.sym_size(1).guard_int(__FILE__, __LINE__) : 0;
  const Normalised<> results = channel_norm({x, scale, shift}, groups, eps);
  if (mean.defined() && x.sym_numel() != 0) {
    // PyTorch's kernels give no variance.
    const Tensor found =
        results.variance.defined() ? results.variance : (results.rstd.pow(-2) - eps).clamp_min(0);
    update(running, x, results.mean, found, by_image);
  }
  return results;
}

Normalised<> group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                        double eps) {
  RULE_CHECK(groups > 0, "Expected num groups to be greater than 0, got ", groups);
  RULE_EXPECT(x.dim() >= 2 && x.sym_size(1) % groups == 0, "the groups do not divide the channels");
  for (const auto& parameter : {weight, bias}) {
    RULE_EXPECT(!parameter.defined() || parameter.sym_sizes() == x.sym_sizes().slice(1, 1),
                "expected one parameter a channel");
  }
  expect_norm_dtypes(x, {weight, bias});
  return channel_norm({x, weight, bias}, groups, eps);
}

// That of the result of PyTorch's CPU kernel, which takes any dense images as they are.
at::MemoryFormat batch_norm_format(const Tensor& x) {
  if (x.is_contiguous()) return at::MemoryFormat::Contiguous;
  const bool last = (x.dim() == 4 || x.dim() == 5) && x.movedim(1, -1).is_contiguous();
  if (!last) return x.suggest_memory_format();
  return x.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
}

at::MemoryFormat group_norm_format(const Tensor& x) {
  return x.is_cpu() ? x.suggest_memory_format() : at::MemoryFormat::Contiguous;
}

Normalised<> batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const Running& running, double eps) {
  Normalised<> results = with_running(x, weight, bias, running, eps, false);
  if (x.is_cpu()) results.y = in_format(results.y, batch_norm_format(x));
  return results;
}

Normalised<> instance_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                           const Running& running, double eps) {
  // PyTorch's makes x contiguous and keeps that, so x may be overwritten.
  return with_running(x.contiguous(), weight, bias, running, eps, true);
}

Tensor group(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
             double eps) {
  if (x.sym_numel() == 0) Call::current().probe();  // Releases differ in which sizes may be 0.
  // As in PyTorch, it is the copy that is kept, so x may then be overwritten.
  const auto format = group_norm_format(x);
  return in_format(group_norm(in_format(x, format), groups, weight, bias, eps).y, format);
}

template <auto norm>
std::optional<Tensor> tracked(const Tensor& x, const Tensor& weight, const Tensor& bias,
                              const Tensor& mean, const Tensor& variance, bool training,
                              double momentum, double eps) {
  if (x.dim() < 2 && x.sym_numel() == 0) return std::nullopt;  // PyTorch accepts it.
  return norm(x, weight, bias, {mean, variance, training, momentum}, eps).y;
}

std::optional<Normalised<>> native_group_norm(const Tensor& x, const Tensor& weight,
                                              const Tensor& bias, SymInt batch, SymInt channels,
                                              SymInt size, int64_t groups, double eps) {
  RULE_EXPECT(x.sym_numel() == batch * channels * size, "the input is not of size N * C * HxW");
  if (x.sym_numel() == 0) return std::nullopt;
  Normalised<> results =
      group_norm(x.reshape_symint({batch, channels, size}), groups, weight, bias, eps);
  results.y = in_format(results.y.reshape_symint(x.sym_sizes()), group_norm_format(x));
  // Here the statistics are differentiable too.
  if (current_level() > 1 || innermost_value(x).requires_grad()) {
    const Tensor rows = x.reshape_symint({batch, groups, channels / groups * size});
    const Statistics statistics = statistics_of(rows, {2}, true, eps);
    results.mean = statistics.mean.squeeze(2);
    results.rstd = statistics.rstd.squeeze(2);
  }
  return with_native_dtypes(x, results);
}

Normalised<> native_batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                               const Tensor& mean, const Tensor& variance, bool training,
                               double momentum, double eps) {
  RULE_EXPECT(!training || x.sym_numel() != 0, "the input has no elements");
  Normalised<> results = batch_norm(x, weight, bias, {mean, variance, training, momentum}, eps);
  if (!training && x.is_cpu()) {  // There, nothing is saved in eval mode.
    for (Tensor* each : {&results.mean, &results.rstd}) *each = at::empty({0}, each->options());
  }
  return with_native_dtypes(x, results);
}

Normalised<> without_statistics(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                bool training, double momentum, double eps) {
  return native_batch_norm(x, weight, bias, {}, {}, training, momentum, eps);
}

template <bool training>
Normalised<> in_mode(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& mean,
                     const Tensor& variance, double momentum, double eps) {
  return native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps);
}

// The fourth result is cuDNN's workspace, which the rules do not use.
template <bool training>
auto with_workspace(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& mean,
                    const Tensor& variance, double momentum, double eps) {
  const Tensor workspace = at::empty({0}, x.options().dtype(at::kByte));
  const auto results = in_mode<training>(x, weight, bias, mean, variance, momentum, eps);
  return std::tuple(results.y, results.mean, results.rstd, workspace);
}

// Returns updated copies, so each sample gets its own even of shared statistics.
auto functional(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& mean,
                const Tensor& variance, bool training, double momentum, double eps) {
  const auto copy = [&](const Tensor& buffer) {
    return x.new_zeros_symint(buffer.sym_sizes(), buffer.options()) + buffer;
  };
  const Tensor new_mean = copy(mean), new_variance = copy(variance);
  const auto results =
      native_batch_norm(x, weight, bias, new_mean, new_variance, training, momentum, eps);
  return std::tuple(results.y, results.mean, results.rstd, new_mean, new_variance);
}

// PyTorch's kernels trust the sizes of these arguments, so the checks cannot be left to a probe.
Tensor sized(const Tensor& tensor, const Shape& sizes, const char* name) {
  RULE_CHECK(tensor.defined(), name, " is missing");
  RULE_CHECK(tensor.sym_numel() == product(sizes), name, " has ", tensor.sym_numel(),
             " elements, expected ", product(sizes));
  return tensor.sym_sizes() == c10::SymIntArrayRef(sizes) ? tensor : tensor.reshape_symint(sizes);
}

Affine<> checked(const Tensor& grad, const Tensor& x, const Shape& sizes, const Tensor& mean,
                 const Tensor& rstd, const Tensor& weight, int64_t groups, bool frozen,
                 Affine<bool> wanted) {
  const Shape statistics = groups ? Shape{sizes[0], groups} : Shape{sizes[1]};
  const Tensor seed = sized(grad, sizes, "the gradient"), images = sized(x, sizes, "the input"),
               means = sized(mean, statistics, "the mean"),
               rstds = sized(rstd, statistics, "the variance or its inverse root"),
               scale = weight.defined() ? sized(weight, {sizes[1]}, "the weight") : weight;
  RULE_CHECK(grad.scalar_type() == x.scalar_type(), "the gradient does not have the input's dtype");
  expect_norm_dtypes(x, weight, /*batch_norm=*/groups == 0);
  Affine<> grads = channel_norm_backward(seed, images, means, rstds, scale, groups, frozen, wanted);
  if (wanted.x) grads.x = sized(grads.x, x.sym_sizes().vec(), "the result");
  return with_native_dtypes(x, grads);
}

std::optional<Affine<>> native_group_norm_backward(const Tensor& grad, const Tensor& x,
                                                   const Tensor& mean, const Tensor& rstd,
                                                   const Tensor& weight, SymInt batch,
                                                   SymInt channels, SymInt size, int64_t groups,
                                                   Affine<bool> wanted) {
  RULE_CHECK(groups > 0 && channels % groups == 0, "the groups do not divide the channels");
  if (x.sym_numel() == 0) return std::nullopt;
  return checked(grad, x, {batch, channels, size}, mean, rstd, weight, groups, false, wanted);
}

std::optional<Affine<>> native_batch_norm_backward(const Tensor& grad, const Tensor& x,
                                                   const Tensor& weight, const Tensor& running_mean,
                                                   const Tensor& running_variance,
                                                   const Tensor& mean, const Tensor& rstd,
                                                   bool training, double eps, Affine<bool> wanted) {
  RULE_CHECK(x.dim() >= 2, "expected an input of shape [N, C, ...]");
  RULE_CHECK(x.sym_numel() != 0, "the input has no elements");
  const Shape sizes = x.sym_sizes().vec();
  if (training) return checked(grad, x, sizes, mean, rstd, weight, 0, false, wanted);
  RULE_CHECK(running_variance.defined(), "running_var must be defined in evaluation mode");
  const Tensor known_rstd = (cast(running_variance, statistics_dtype(x)) + eps).rsqrt();
  return checked(grad, x, sizes, running_mean, known_rstd, weight, 0, true, wanted);
}

}  // namespace

RULES(rules) {
  rules.rewrite<group>("group_norm");
  rules.rewrite<tracked<batch_norm>>("batch_norm");
  rules.rewrite<tracked<instance_norm>>("instance_norm");
  rules.decompose<native_group_norm>("native_group_norm");
  rules.decompose<native_batch_norm>("native_batch_norm", "_native_batch_norm_legit");
  rules.decompose<without_statistics>("_native_batch_norm_legit.no_stats");
  rules.decompose<in_mode<false>>("_native_batch_norm_legit_no_training");
  rules.decompose<functional>("_native_batch_norm_legit_functional");
  rules.decompose<with_workspace<true>>("_batch_norm_with_update");
  rules.decompose<with_workspace<false>>("_batch_norm_no_update");
  rules.decompose<native_group_norm_backward>("native_group_norm_backward");
  rules.decompose<native_batch_norm_backward>("native_batch_norm_backward", "batch_norm_backward");
  // For their derivatives: PyTorch has none of the first, and the second's writes in place.
  rules.rewrite<native_group_norm_backward>("native_group_norm_backward");
  rules.rewrite<native_batch_norm_backward>("native_batch_norm_backward", "batch_norm_backward");
}

}  // namespace batchrules
