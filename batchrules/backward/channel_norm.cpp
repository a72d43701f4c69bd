#include "batchrules/backward/channel_norm.h"

#include "batchrules/backward/normalise.h"
#include "batchrules/core/rules.h"
#include "batchrules/forward/grouping.h"
#include "batchrules/kernels/norm.h"

namespace batchrules {
namespace {

Tensors primitive(const Tensor& grad, const Tensor& x, const Tensor& mean, const Tensor& rstd,
                  const Tensor& weight, int64_t groups, bool frozen, Mask wanted) {
  const Grouping view(x, groups);
  const ScalarType wide = statistics_dtype(x);
  const Tensor images = view.images(x), seed = cast(view.images(grad), wide),
               scale = view.parameter(weight);
  Statistics statistics{view.statistic(cast(mean, wide)), view.statistic(cast(rstd, wide)), {}};
  if (!frozen) statistics = tied_to(images, statistics, view.reduced());
  const auto by_channel = [](const Tensor& terms) { return terms.sum({1, 4}).flatten(1); };

  Tensors grads(3);
  if (frozen) {
    if (has(wanted, 0)) grads[0] = seed * scale_and_shift(statistics.rstd, scale, {});
    if (has(wanted, 1)) grads[1] = by_channel(seed * (images - statistics.mean)) * cast(rstd, wide);
  } else {
    const Tensor normal = standardise(images, statistics);
    if (has(wanted, 0))
      grads[0] = pull_back_standardise(scale_and_shift(seed, scale, {}), normal, statistics,
                                       view.reduced());
    if (has(wanted, 1)) grads[1] = by_channel(seed * normal);
  }
  if (has(wanted, 0)) grads[0] = cast(view.as_images(grads[0]), x.scalar_type());
  if (has(wanted, 2)) grads[2] = by_channel(seed);
  return grads;
}

// With lanes as channels, PyTorch's kernels give each lane its own parameter gradients.
Tensors portable(const Tensor& grad, const Tensor& x, const Tensor& mean, const Tensor& rstd,
                 const Tensor& weight, int64_t groups, bool frozen, Mask wanted) {
  const Grouping view(x, groups);
  const SymInt lanes = count_lanes({grad, x, mean, rstd, weight});
  if (frozen || !view.can_fold(lanes))
    return primitive(grad, x, mean, rstd, weight, groups, frozen, wanted);
  const ScalarType wide = statistics_dtype(x), dtype = groups ? kernel_dtype(x) : wide;
  // Group norm's kernel takes the mean off its sums, which cancels if the mean is large.
  const bool centre = groups && dtype == wide;
  const Tensor input =
      centre ? view.as_images(view.images(x) - view.statistic(cast(mean, wide))) : x;
  const Tensor seed = view.fold(cast(grad, kernel_dtype(x)), lanes),
               images = view.fold(cast(input, kernel_dtype(x)), lanes);
  const Tensor scale = weight.defined()
                           ? view.fold_parameter(cast(weight, dtype), lanes)
                           : at::ones_symint({images.sym_size(1)}, x.options().dtype(dtype));
  const auto flat = [&](const Tensor& each) {
    return expand_lanes(cast(each, dtype), lanes).flatten().contiguous();
  };
  const std::array mask{has(wanted, 0), has(wanted, 1), has(wanted, 2)};
  const auto [grad_x, grad_weight, grad_bias] =
      groups ? at::native_group_norm_backward_symint(
                   seed, images, flat(centre ? at::zeros_like(mean) : mean).unsqueeze(0),
                   flat(rstd).unsqueeze(0), scale, 1, images.sym_size(1), images.sym_size(2),
                   view.folded_groups(lanes), mask)
             : at::native_batch_norm_backward(seed, images, scale, {}, {}, flat(mean), flat(rstd),
                                              true, 0, mask);
  const auto by_lane = [&](int index, const Tensor& folded) {
    return mask[index] ? view.unfold_parameter_gradient(cast(folded, wide), lanes) : Tensor();
  };
  return {mask[0] ? cast(view.unfold(grad_x, lanes), x.scalar_type()) : Tensor(),
          by_lane(1, grad_weight), by_lane(2, grad_bias)};
}

const Fused fused({.name = "channel_norm_backward",
                   .arguments = "Tensor grad, Tensor x, Tensor mean, Tensor rstd, Tensor? weight, "
                                "int groups, bool frozen, "
                                "int wanted",
                   .outputs = 3,
                   .kernel = Fused::typed<kernels::channel_norm_backward>,
                   .portable = Fused::typed<portable>,
                   .primitive = Fused::typed<primitive>});

// PyTorch's kernels trust the sizes of these arguments, so the checks cannot be left to a probe.
Tensor sized(const Tensor& tensor, const Shape& sizes, const char* name) {
  RULE_CHECK(tensor.defined(), name, " is missing");
  RULE_CHECK(tensor.sym_numel() == product(sizes), name, " has ", tensor.sym_numel(),
             " elements, expected ", product(sizes));
  return tensor.sym_sizes() == c10::SymIntArrayRef(sizes) ? tensor : tensor.reshape_symint(sizes);
}

Tensors checked(const Tensor& grad, const Tensor& x, const Shape& sizes, const Tensor& mean,
                const Tensor& rstd, const Tensor& weight, int64_t groups, bool frozen,
                std::array<bool, 3> wanted) {
  const Shape statistics = groups ? Shape{sizes[0], groups} : Shape{sizes[1]};
  const Tensors in{sized(grad, sizes, "the gradient"), sized(x, sizes, "the input"),
                   sized(mean, statistics, "the mean"),
                   sized(rstd, statistics, "the variance or its inverse root"),
                   weight.defined() ? sized(weight, {sizes[1]}, "the weight") : weight};
  RULE_CHECK(grad.scalar_type() == x.scalar_type(), "the gradient does not have the input's dtype");
  expect_norm_dtypes(x, weight);
  Tensors grads = fused(in[0], in[1], in[2], in[3], in[4], groups, frozen, to_mask(wanted));
  if (wanted[0]) grads[0] = sized(grads[0], x.sym_sizes().vec(), "the result");
  return with_native_dtypes(x, grads);
}

using Gradients = std::optional<std::tuple<Tensor, Tensor, Tensor>>;

Gradients native_group_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                                     const Tensor& rstd, const Tensor& weight, SymInt batch,
                                     SymInt channels, SymInt size, int64_t groups,
                                     std::array<bool, 3> wanted) {
  RULE_CHECK(groups > 0 && channels % groups == 0, "the groups do not divide the channels");
  if (x.sym_numel() == 0) return std::nullopt;
  return three(
      checked(grad, x, {batch, channels, size}, mean, rstd, weight, groups, false, wanted));
}

Gradients native_batch_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& weight,
                                     const Tensor& running_mean, const Tensor& running_variance,
                                     const Tensor& mean, const Tensor& rstd, bool training,
                                     double eps, std::array<bool, 3> wanted) {
  RULE_CHECK(x.dim() >= 2, "expected an input of shape [N, C, ...]");
  RULE_CHECK(x.sym_numel() != 0, "the input has no elements");
  const Shape sizes = x.sym_sizes().vec();
  if (training) return three(checked(grad, x, sizes, mean, rstd, weight, 0, false, wanted));
  RULE_CHECK(running_variance.defined(), "running_var must be defined in evaluation mode");
  const Tensor known_rstd = (cast(running_variance, statistics_dtype(x)) + eps).rsqrt();
  return three(checked(grad, x, sizes, running_mean, known_rstd, weight, 0, true, wanted));
}

}  // namespace

Tensors channel_norm_derivative(const Saved& saved) {
  const bool frozen = saved.inputs[3].defined();
  return saved.call(fused, saved.grads[0], saved.inputs[0], saved.outputs[1], saved.outputs[2],
                    saved.inputs[1], saved.options[0], frozen, saved.needs);
}

RULES(rules) {
  rules.decompose<native_group_norm_backward>("native_group_norm_backward");
  rules.decompose<native_batch_norm_backward>("native_batch_norm_backward", "batch_norm_backward");
  // For their derivatives: PyTorch has none of the first, and the second's writes in place.
  rules.rewrite<native_group_norm_backward>("native_group_norm_backward");
  rules.rewrite<native_batch_norm_backward>("native_batch_norm_backward", "batch_norm_backward");
}

}  // namespace batchrules
