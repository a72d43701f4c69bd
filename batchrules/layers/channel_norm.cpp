#include "batchrules/layers/channel_norm.h"

#include "batchrules/kernels/norm.h"
#include "batchrules/layers/channel_norm_views.h"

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

Affine<> primitive_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                            const Tensor& rstd, const Tensor& weight, int64_t groups, bool frozen,
                            Affine<bool> wanted) {
  const Grouping view(x, groups);
  const ScalarType wide = statistics_dtype(x);
  const Tensor images = view.images(x), seed = cast(view.images(grad), wide),
               scale = view.parameter(weight);
  Statistics statistics{view.statistic(cast(mean, wide)), view.statistic(cast(rstd, wide)), {}};
  if (!frozen) statistics = tied_to(images, statistics, view.reduced());
  const auto by_channel = [](const Tensor& terms) { return terms.sum({1, 4}).flatten(1); };

  Affine<> grads;
  if (frozen) {
    if (wanted.x) grads.x = seed * scale_and_shift(statistics.rstd, scale, {});
    if (wanted.weight)
      grads.weight = by_channel(seed * (images - statistics.mean)) * cast(rstd, wide);
  } else {
    const Tensor normal = standardise(images, statistics);
    if (wanted.x)
      grads.x = pull_back_standardise(scale_and_shift(seed, scale, {}), normal, statistics,
                                      view.reduced());
    if (wanted.weight) grads.weight = by_channel(seed * normal);
  }
  if (wanted.x) grads.x = cast(view.as_images(grads.x), x.scalar_type());
  if (wanted.bias) grads.bias = by_channel(seed);
  return grads;
}

// With lanes as channels, PyTorch's kernels give each lane its own parameter gradients.
Affine<> portable_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                           const Tensor& rstd, const Tensor& weight, int64_t groups, bool frozen,
                           Affine<bool> wanted) {
  const Grouping view(x, groups);
  const SymInt lanes = count_lanes({grad, x, mean, rstd, weight});
  if (frozen || !view.can_fold(lanes))
    return primitive_backward(grad, x, mean, rstd, weight, groups, frozen, wanted);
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
  const std::array mask{wanted.x, wanted.weight, wanted.bias};
  const auto [grad_x, grad_weight, grad_bias] =
      groups ? at::native_group_norm_backward_symint(
                   seed, images, flat(centre ? at::zeros_like(mean) : mean).unsqueeze(0),
                   flat(rstd).unsqueeze(0), scale, 1, images.sym_size(1), images.sym_size(2),
                   view.folded_groups(lanes), mask)
             : at::native_batch_norm_backward(seed, images, scale, {}, {}, flat(mean), flat(rstd),
                                              true, 0, mask);
  const auto by_lane = [&](bool is_wanted, const Tensor& folded) {
    return is_wanted ? view.unfold_parameter_gradient(cast(folded, wide), lanes) : Tensor();
  };
  return {wanted.x ? cast(view.unfold(grad_x, lanes), x.scalar_type()) : Tensor(),
          by_lane(wanted.weight, grad_weight), by_lane(wanted.bias, grad_bias)};
}

const Fused backward(
    {.name = "channel_norm_backward",
     .arguments = "Tensor grad, Tensor x, Tensor mean, Tensor rstd, Tensor? weight, "
                  "int groups, bool frozen, "
                  "int wanted",
     .outputs = 3,
     .kernel = Fused::typed<kernels::channel_norm_backward>,
     .portable = Fused::typed<portable_backward>,
     .primitive = Fused::typed<primitive_backward>});

Tensors derivative(const Saved<ChannelNorm, Normalised>& saved) {
  const auto& [x, weight, bias, known_mean, known_variance] = saved.inputs;
  return saved.call(backward, saved.grads.y, x, saved.outputs.mean, saved.outputs.rstd, weight,
                    saved.option<int64_t>("groups"), known_mean.defined(), saved.needs);
}

ChannelNorm<bool> keeps(ChannelNorm<bool>) {
  return {.x = true, .weight = true, .known_mean = true};
}

const Fused forward(
    {.name = "channel_norm",
     .arguments =
         "Tensor x, Tensor? weight, Tensor? bias, Tensor? known_mean, Tensor? known_variance, "
         "int groups, float eps",
     .outputs = 4,
     .differentiable = 1,
     .kernel = Fused::typed<kernels::channel_norm>,
     .portable = Fused::typed<portable>,
     .primitive = Fused::typed<primitive>,
     .derivative = Fused::derived<derivative>,
     .keeps_inputs = Fused::kept<keeps>,
     .keeps_outputs = mask_of(Normalised<bool>{.mean = true, .rstd = true})});

}  // namespace

Normalised<> channel_norm(const ChannelNorm<>& layer, int64_t groups, double eps) {
  return named<Normalised>(forward(layer, groups, eps));
}

Affine<> channel_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                               const Tensor& rstd, const Tensor& weight, int64_t groups,
                               bool frozen, Affine<bool> wanted) {
  return named<Affine>(backward(grad, x, mean, rstd, weight, groups, frozen, wanted));
}

}  // namespace batchrules
