#include "batchrules/forward/channel_norm.h"

#include "batchrules/backward/channel_norm.h"
#include "batchrules/forward/grouping.h"
#include "batchrules/forward/normalise.h"
#include "batchrules/kernels/norm.h"

namespace batchrules {
namespace {

Tensors primitive(const Tensor& x, const Tensor& weight, const Tensor& bias,
                  const Tensor& known_mean, const Tensor& known_variance, int64_t groups,
                  double eps) {
  const Grouping view(x, groups);
  const Tensor images = view.images(x);
  const auto known = [&](const Tensor& value) {
    return view.statistic(value.detach().to(statistics_dtype(x), false, true));
  };
  const Statistics found =
      known_mean.defined() ? Statistics{known(known_mean), (known(known_variance) + eps).rsqrt(),
                                        known(known_variance)}
                           : statistics_of(images, view.reduced(), true, eps);
  const Tensor y =
      scale_and_shift(standardise(images, found), view.parameter(weight), view.parameter(bias));
  const auto plain = [&](const Tensor& each) { return view.as_statistic(each, each.sym_size(0)); };
  return {cast(view.as_images(y), x.scalar_type()), plain(found.mean), plain(found.rstd),
          plain(found.variance)};
}

// With known statistics the layer is one multiply-add, which broadcasts over lanes.
Tensors frozen(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& known_mean,
               const Tensor& known_variance, double eps) {
  const Grouping view(x, 0);
  const auto copied = [&](const Tensor& value) {
    return value.to(statistics_dtype(x), false, true);
  };
  const Tensor mean = copied(known_mean), variance = copied(known_variance),
               rstd = (variance + eps).rsqrt();
  const Tensor scale = scale_and_shift(rstd, weight, {}),
               shift = scale_and_shift(-mean, scale, bias);
  const Tensor y = at::addcmul(view.parameter(shift), view.images(x), view.parameter(scale));
  return {cast(view.as_images(y), x.scalar_type()), mean, rstd, variance};
}

Tensors portable(const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const Tensor& known_mean, const Tensor& known_variance, int64_t groups,
                 double eps) {
  if (known_mean.defined()) return frozen(x, weight, bias, known_mean, known_variance, eps);
  const Grouping view(x, groups);
  const SymInt lanes = count_lanes({x, weight, bias});
  if (!view.can_fold(lanes)) return primitive(x, weight, bias, {}, {}, groups, eps);
  const ScalarType wide = statistics_dtype(x), dtype = groups ? kernel_dtype(x) : wide;
  const Tensor images = view.fold(cast(x, kernel_dtype(x)), lanes);
  const Tensor scale = view.fold_parameter(cast(weight, dtype), lanes),
               shift = view.fold_parameter(cast(bias, dtype), lanes);
  const auto [y, mean, rstd] =
      groups ? at::native_group_norm_symint(images, scale, shift, 1, images.sym_size(1),
                                            images.sym_size(2), view.folded_groups(lanes), eps)
             : at::native_batch_norm(images, scale, shift, {}, {}, true, 0, eps);
  const Tensor rstds = view.as_statistic(cast(rstd, wide), lanes);
  return {cast(view.unfold(y, lanes), x.scalar_type()), view.as_statistic(cast(mean, wide), lanes),
          rstds, (rstds.pow(-2) - eps).clamp_min(0)};
}

const Fused fused(
    {.name = "channel_norm",
     .arguments =
         "Tensor x, Tensor? weight, Tensor? bias, Tensor? known_mean, Tensor? known_variance, "
         "int groups, float eps",
     .outputs = 4,
     .differentiable = 1,
     .kernel = Fused::typed<kernels::channel_norm>,
     .portable = Fused::typed<portable>,
     .primitive = Fused::typed<primitive>,
     .derivative = channel_norm_derivative,
     .keeps_inputs = [](Mask) -> Mask { return 0b01011; },
     .keeps_outputs = 0b0110});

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

Tensors with_running(const Tensor& x, const Tensor& weight, const Tensor& bias,
                     const Running& running, double eps, bool by_image) {
  RULE_CHECK(x.dim() >= 2, "expected an input of shape [N, C, ...], but it has ", x.dim(),
             " dimensions");
  const Tensor scale = one_a_channel(x, weight), shift = one_a_channel(x, bias);
  const Tensor mean = one_a_channel(x, running.mean), variance = one_a_channel(x, running.variance);
  RULE_EXPECT(mean.defined() == variance.defined(), "expected both running statistics or neither");
  RULE_CHECK(running.training || mean.defined(), "running_mean must be defined in evaluation mode");
  expect_norm_dtypes(x, {scale, shift, mean, variance});
  for (const auto& buffer : {mean, variance}) {
    RULE_CHECK(!buffer.defined() || !buffer.requires_grad() || !at::GradMode::is_enabled(),
               "not differentiable with respect to the running statistics");
  }
  if (!running.training) return fused(x, scale, shift, mean, variance, 0, eps);

  RULE_CHECK(
      !mean.defined() || (batch_levels(x) & ~(batch_levels(mean) & batch_levels(variance))) == 0,
      "every sample of this vmap would write the same running_mean and running_var in place. Batch "
      "them too, or "
      "use eval mode, track_running_stats=False or batchrules.per_sample_grad.");
  const int64_t groups = by_image ? x.sym_size(1).guard_int(__FILE__, __LINE__) : 0;
  const Tensors results = fused(x, scale, shift, Tensor(), Tensor(), groups, eps);
  if (mean.defined() && x.sym_numel() != 0) update(running, x, results[1], results[3], by_image);
  return results;
}

}  // namespace

Tensors group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                   double eps) {
  RULE_CHECK(groups > 0, "Expected num groups to be greater than 0, got ", groups);
  RULE_EXPECT(x.dim() >= 2 && x.sym_size(1) % groups == 0, "the groups do not divide the channels");
  for (const auto& parameter : {weight, bias}) {
    RULE_EXPECT(!parameter.defined() || parameter.sym_sizes() == x.sym_sizes().slice(1, 1),
                "expected one parameter a channel");
  }
  expect_norm_dtypes(x, {weight, bias});
  return fused(x, weight, bias, Tensor(), Tensor(), groups, eps);
}

Tensors batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                   const Running& running, double eps) {
  return with_running(x, weight, bias, running, eps, false);
}

Tensors instance_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                      const Running& running, double eps) {
  return with_running(x, weight, bias, running, eps, true);
}

}  // namespace batchrules
