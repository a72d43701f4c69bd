#include "batchrules/layers/channel_norm.h"

#include "batchrules/core/devices.h"
#include "batchrules/kernels/norm.h"
#include "batchrules/layers/channel_norm_views.h"
#include "batchrules/layers/norm_changes.h"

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

// PyTorch's batch norm takes its vectors all in the input's dtype, or all in that of statistics.
ScalarType vector_dtype(const Tensor& x, at::TensorList vectors) {
  const bool alike = std::all_of(vectors.begin(), vectors.end(), [&](const Tensor& each) {
    return !each.defined() || each.scalar_type() == kernel_dtype(x);
  });
  return alike ? kernel_dtype(x) : statistics_dtype(x);
}

// With known statistics the layer is one multiply-add. The statistics that it returns are copies,
// since the buffers may change before the backward pass.
Normalised<> frozen(const ChannelNorm<>& layer, double eps) {
  const auto& [x, weight, bias, known_mean, known_variance] = layer;
  const ScalarType wide = statistics_dtype(x);
  const Tensors vectors{weight, bias, known_mean, known_variance};
  Tensor y, mean, rstd;
  if (count_lanes(vectors) == 1 && x.sym_numel() != 0) {
    const auto in_kernel = [&, dtype = vector_dtype(x, vectors)](const Tensor& each) {
      return each.defined() ? cast(one_lane(each), dtype).contiguous() : each;
    };
    std::tie(y, mean, rstd) = at::native_batch_norm(
        cast(x, kernel_dtype(x)).flatten(0, 1), in_kernel(weight), in_kernel(bias),
        in_kernel(known_mean), in_kernel(known_variance), false, 0, eps);
    y = cast(y, x.scalar_type()).unflatten_symint(0, x.sym_sizes().slice(0, 2));
    // The CPU's kernel returns no statistics.
    if (mean.sym_numel() != 0)
      return {y, cast(mean, wide).unsqueeze(0), cast(rstd, wide).unsqueeze(0)};
  }
  mean = known_mean.to(wide, false, true);
  rstd = (cast(known_variance, wide) + eps).rsqrt();
  if (y.defined()) return {y, mean, rstd};
  const Grouping view(x, 0);
  const Tensor scale = scale_and_shift(rstd, weight, {}),
               shift = scale_and_shift(-mean, scale, bias);
  y = at::addcmul(view.parameter(shift), view.images(x), view.parameter(scale));
  return {cast(view.as_images(y), x.scalar_type()), mean, rstd};
}

// Instance norm goes to batch norm's kernels, which keep float32 parameters beside a low precision.
Normalised<> portable(const ChannelNorm<>& layer, int64_t groups, double eps) {
  if (layer.known_mean.defined()) return frozen(layer, eps);
  const Tensor &x = layer.x, &weight = layer.weight, &bias = layer.bias;
  const Grouping view(x, groups);
  const SymInt lanes = count_lanes({x, weight, bias});
  if (!view.can_fold(lanes)) {
    return named<Normalised>(primitive(x, weight, bias, {}, {}, groups, eps));
  }
  const ScalarType wide = statistics_dtype(x),
                   dtype = view.by_channel() ? vector_dtype(x, {weight, bias}) : kernel_dtype(x);
  // For group norm with shared parameters, the lanes are simply more images.
  const bool as_images = !view.by_channel() && count_lanes({weight, bias}) == 1;
  const auto in_kernel = [&](const Tensor& each) {
    if (!each.defined()) return each;
    return as_images ? cast(one_lane(each), dtype).contiguous()
                     : view.fold_parameter(cast(each, dtype), lanes);
  };
  Tensor images = view.fold(cast(x, kernel_dtype(x)), lanes);
  if (as_images)
    images = images.view_symint({lanes * x.sym_size(1), x.sym_size(2), images.sym_size(2)});
  const auto [y, mean, rstd] =
      view.by_channel()
          ? at::native_batch_norm(images, in_kernel(weight), in_kernel(bias), {}, {}, true, 0, eps)
          : at::native_group_norm_symint(images, in_kernel(weight), in_kernel(bias),
                                         images.sym_size(0), images.sym_size(1), images.sym_size(2),
                                         as_images ? groups : view.folded_groups(lanes), eps);
  return {cast(view.unfold(y, lanes), x.scalar_type()), view.as_statistic(cast(mean, wide), lanes),
          view.as_statistic(cast(rstd, wide), lanes)};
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
Affine<> folded_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                         const Tensor& rstd, const Tensor& weight, int64_t groups, bool frozen,
                         Affine<bool> wanted) {
  const Grouping view(x, groups);
  const SymInt lanes = count_lanes({grad, x, mean, rstd, weight});
  const ScalarType wide = statistics_dtype(x), dtype = view.by_channel() ? wide : kernel_dtype(x);
  // Group norm's kernel takes the mean off its sums, which cancels if the mean is large. On a GPU
  // that is left as the loop has it, for the sake of two launches.
  const bool centre = !view.by_channel() && x.is_cpu();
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
  const Tensor means = flat(centre ? at::zeros_like(mean) : mean), rstds = flat(rstd);
  const std::array mask{wanted.x, wanted.weight, wanted.bias};
  const auto [grad_x, grad_weight, grad_bias] =
      view.by_channel()
          ? at::native_batch_norm_backward(seed, images, scale, frozen ? means : Tensor(),
                                           frozen ? rstds.pow(-2) : Tensor(), means, rstds, !frozen,
                                           0, mask)
          : at::native_group_norm_backward_symint(
                seed, images, means.unsqueeze(0), rstds.unsqueeze(0), scale, 1, images.sym_size(1),
                images.sym_size(2), view.folded_groups(lanes), mask);
  const auto by_lane = [&](bool is_wanted, const Tensor& folded) {
    return is_wanted ? view.unfold_parameter_gradient(cast(folded, wide), lanes) : Tensor();
  };
  return {wanted.x ? cast(view.unfold(grad_x, lanes), x.scalar_type()) : Tensor(),
          by_lane(wanted.weight, grad_weight), by_lane(wanted.bias, grad_bias)};
}

Affine<> portable_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                           const Tensor& rstd, const Tensor& weight, int64_t groups, bool frozen,
                           Affine<bool> wanted) {
  const Grouping view(x, groups);
  const Tensors all{grad, x, mean, rstd, weight};
  // The groups of all images are a side of the CUDA kernel's grid.
  const SymInt sides = x.sym_size(1) * groups;
  if ((frozen && !wanted.weight) || !view.can_fold(count_lanes(all)) ||
      (!view.by_channel() && sides > kGridSide)) {
    return primitive_backward(grad, x, mean, rstd, weight, groups, frozen, wanted);
  }
  if (view.by_channel())
    return folded_backward(grad, x, mean, rstd, weight, groups, frozen, wanted);
  return named<Affine>(in_lanes_of(how_many(sides, kGridSide), all, [&](const Tensors& piece) {
    const Tensor &seed = piece[0], &images = piece[1], &means = piece[2], &rstds = piece[3];
    return listed(folded_backward(seed, images, means, rstds, piece[4], groups, false, wanted));
  }));
}

template <bool differentiable>
NormChanges<> changes_of(const NormPullback<>& at, const Affine<>& change, int64_t groups,
                         bool frozen, NormChanges<bool> wanted) {
  const Grouping view(at.x, groups);
  const auto images = [&](const Tensor& each) { return each.defined() ? view.images(each) : each; };
  const ScalarType wide = statistics_dtype(at.x);
  const Tensor x = images(at.x);
  Statistics statistics{
      view.statistic(cast(at.mean, wide)), view.statistic(cast(at.rstd, wide)), {}};
  if (differentiable && !frozen) statistics = tied_to(x, statistics, view.reduced());
  NormChanges<> results = changes_by_formula(
      images(at.grad), x, statistics, view.parameter(at.weight),
      {images(change.x), view.parameter(change.weight), view.parameter(change.bias)},
      frozen ? Dims() : view.reduced(), wanted);
  if (wanted.y) results.y = view.as_images(results.y);
  if (wanted.x) results.x = view.as_images(results.x);
  if (wanted.weight) results.weight = results.weight.sum({1, 4}).flatten(1);
  return results;
}

const std::string kChangesArguments =
    c10::str(kNormChangesTensors, ", int groups, bool frozen, int wanted");

const Fused changes({.name = "channel_norm_changes",
                     .arguments = kChangesArguments.c_str(),
                     .outputs = 3,
                     .kernel = Fused::typed<kernels::channel_norm_changes>,
                     .portable = Fused::typed<changes_of<false>>,
                     .primitive = Fused::typed<changes_of<true>>});

const Fused backward(
    {.name = "channel_norm_backward",
     .arguments = "Tensor grad, Tensor x, Tensor mean, Tensor rstd, Tensor? weight, "
                  "int groups, bool frozen, "
                  "int wanted",
     .outputs = 3,
     .kernel = Fused::typed<kernels::channel_norm_backward>,
     .portable = Fused::typed<portable_backward>,
     .primitive = Fused::typed<primitive_backward>,
     .derivative = [](const Context& saved) { return norm_backward_derivative(saved, changes); },
     .tangent = [](const Context& saved) { return norm_backward_tangent(saved, changes); }});

bool is_frozen(const Context& saved) { return members<ChannelNorm>(saved.given).known_mean; }

Tensors derivative(const Saved<ChannelNorm, Normalised>& saved) {
  const Tensor x =
      cut_off_unless(saved.needs.weight || (saved.needs.x && !is_frozen(saved)), saved.inputs.x);
  const NormPullback<> at{saved.grads.y, x, saved.outputs.mean, saved.outputs.rstd,
                          saved.inputs.weight};
  return saved.call(backward, at, saved.option<int64_t>("groups"), is_frozen(saved), saved.needs);
}

Tensors tangent(const Saved<ChannelNorm, Normalised>& saved) {
  const Affine<> change{kept_apart(saved.tangents.x, saved), saved.tangents.weight,
                        saved.tangents.bias};
  if (std::ranges::none_of(fields(change), &Tensor::defined)) return {Tensor()};
  const bool reads_x = change.weight.defined() || (change.x.defined() && !is_frozen(saved));
  const NormPullback<> at{{},
                          kept_apart(cut_off_unless(reads_x, saved.inputs.x), saved),
                          saved.outputs.mean,
                          saved.outputs.rstd,
                          saved.inputs.weight};
  return {saved.call(changes, at, change, saved.option<int64_t>("groups"), is_frozen(saved),
                     NormChanges<bool>{.y = true})[0]};
}

ChannelNorm<bool> keeps(ChannelNorm<bool> needs) { return {.x = true, .weight = needs.x}; }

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
     .tangent = Fused::derived<tangent>,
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
