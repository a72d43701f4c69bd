// Convolution in one to three dimensions, plain or transposed.
#include "batchrules/core/devices.h"
#include "batchrules/core/rules.h"
#include "batchrules/layers/bilinear_layer.h"
#include "batchrules/layers/convolution_options.h"
#include "batchrules/layers/convolution_patches.h"
#include "batchrules/layers/linear.h"

namespace batchrules {
namespace {

// oneDNN's channels-last kernels read 16-bit channels in pairs, even across the edge of a group,
// where a NaN of one lane would reach the next. This makes such operands contiguous.
Tensor without_pairing(const Tensor& groups) {
  return groups.is_cpu() && groups.itemsize() < 4 ? groups.contiguous() : groups;
}

// Lanes as groups: [L, N, C, *S] -> [N, L * C, *S], and back.
Tensor lanes_to_channels(const Tensor& images, const SymInt& lanes) {
  const Tensor groups = expand_lanes(images, lanes).transpose(0, 1).flatten(1, 2);
  return without_pairing(groups);
}

// Dense, as the loop's samples are: users go on to view them.
Tensor channels_to_lanes(const Tensor& images, const SymInt& lanes, bool interleaved = false) {
  const Tensor all =
      images.unflatten_symint(1, {lanes, images.sym_size(1) / lanes}).transpose(0, 1);
  return interleaved ? all.movedim(2, -1).contiguous().movedim(-1, 2) : all.contiguous();
}

// As in the plain layer, results are channels-last if the input or the weight is.
bool wants_interleaved(const Tensor& x, const Tensor& weight) {
  const auto channels_last = [](const Tensor& lanes) {
    return lanes.select(0, 0).suggest_memory_format() != at::MemoryFormat::Contiguous;
  };
  return channels_last(x) || channels_last(weight);
}

// With shared parameters the lanes are more images, and otherwise they are more groups.
Tensors convolve_folded(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvolutionOptions& options) {
  const auto convolve = [&](const Tensor& images, const Tensor& filters, const Tensor& shift,
                            const SymInt& copies) {
    const auto& w = options.window;
    const auto sym = c10::fromIntArrayRefSlow;
    return at::convolution_symint(images, filters, shift, sym(w.stride), sym(w.padding),
                                  sym(w.dilation), options.transposed, sym(options.output_padding),
                                  copies * w.groups);
  };
  if (count_lanes({weight, bias}) == 1) {
    const Tensor y = convolve(x.flatten(0, 1), one_lane(weight), one_lane(bias), 1);
    return {y.unflatten_symint(0, x.sym_sizes().slice(0, 2))};
  }
  const SymInt lanes = count_lanes({weight, bias});
  const Tensor filters = without_pairing(expand_lanes(weight, lanes).flatten(0, 1));
  const Tensor shift = bias.defined() ? expand_lanes(bias, lanes).flatten() : bias;
  // One input for all lanes needs only more output channels.
  const bool widened = x.sym_size(0) == 1 && options.window.groups == 1 && !options.transposed;
  const Tensor y = widened ? convolve(one_lane(x), filters, shift, 1)
                           : convolve(lanes_to_channels(x, lanes), filters, shift, lanes);
  return {channels_to_lanes(y, lanes, wants_interleaved(x, weight))};
}

// CUDA's depthwise kernels count in 32 bits, and so does cuDNN in the one image that groups make.
SymInt most_lanes(const Tensor& x, const SymInt& output_elements) {
  return int32_samples(x, product(x.sym_sizes().slice(1)).max(output_elements));
}

Tensors portable(const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const ConvolutionOptions& options) {
  const SymInt channels =
      options.transposed ? weight.sym_size(2) * options.window.groups : weight.sym_size(1);
  const SymInt places =
      product(options.output_sizes(x.sym_sizes().slice(3), weight.sym_sizes().slice(3)));
  return in_lanes_of(
      most_lanes(x, x.sym_size(1) * channels * places), {x, weight, bias},
      [&](const Tensors& piece) { return convolve_folded(piece[0], piece[1], piece[2], options); });
}

Tensors kernel(const Tensor& x, const Tensor& weight, const Tensor& bias,
               const ConvolutionOptions& options) {
  const Shape sizes = options.output_sizes(x.sym_sizes().slice(3), weight.sym_sizes().slice(3));
  const Tensor y = kernels::convolve(x, weight, bias, options.window, options.transposed,
                                     C10_AS_INTARRAYREF_SLOW(sizes), wants_interleaved(x, weight));
  return y.defined() ? Tensors{y} : Tensors{};
}

// The arguments of the backward operator.
struct Arguments : Pullback<> {
  // PyTorch's kernels on `copies` times the groups. One operand of each call is read for its shape.
  std::tuple<Tensor, Tensor, Tensor> native(const Tensor& seed, const Tensor& images,
                                            const Tensor& filters, const SymInt& copies,
                                            bool of_input) const {
    const auto& w = options.window;
    const auto sym = c10::fromIntArrayRefSlow;
    return at::convolution_backward_symint(seed, images, filters, std::nullopt, sym(w.stride),
                                           sym(w.padding), sym(w.dilation), options.transposed,
                                           sym(options.output_padding), copies * w.groups,
                                           {of_input, !of_input, false});
  }

  ConvolutionOptions options;
  Affine<bool> wanted;
  bool differentiable = false;
};

// An operand whose values are not read. The kernels would copy a strided one, but a derivative
// may multiply it by zero.
Tensor shape_only(const Arguments& a, SymInt first, SymInt second, c10::SymIntArrayRef rest) {
  const Shape sizes = concat({first, second}, rest);
  return a.differentiable ? at::zeros({}, a.x.options()).expand_symint(sizes)
                          : at::empty_symint(sizes, a.x.options());
}

Tensor portable_input_gradient(const Arguments& a) {
  const auto sizes = a.x.sym_sizes();
  const SymInt lanes = count_lanes({a.grad, a.weight});
  if (a.weight.sym_size(0) == 1) {
    const Tensor images = a.x.sym_size(0) == lanes
                              ? a.x.detach().flatten(0, 1)
                              : shape_only(a, lanes * sizes[1], sizes[2], sizes.slice(3));
    return std::get<0>(a.native(a.grad.flatten(0, 1), images, one_lane(a.weight), 1, true))
        .unflatten_symint(0, {lanes, sizes[1]});
  }
  const Tensor images = shape_only(a, sizes[1], lanes * sizes[2], sizes.slice(3));
  return channels_to_lanes(
      std::get<0>(a.native(lanes_to_channels(a.grad, lanes), images,
                           without_pairing(a.weight.flatten(0, 1)), lanes, true)),
      lanes);
}

Tensor weight_gradient_by_groups(const Arguments& a) {
  const auto sizes = a.weight.sym_sizes();
  const SymInt lanes = count_lanes({a.grad, a.x});
  const Tensor filters = shape_only(a, lanes * sizes[1], sizes[2], sizes.slice(3));
  // One input for all lanes needs only more output channels.
  const bool widened =
      a.x.sym_size(0) == 1 && a.options.window.groups == 1 && !a.options.transposed;
  const Tensor images = widened ? one_lane(a.x) : lanes_to_channels(a.x, lanes);
  const auto grads =
      a.native(lanes_to_channels(a.grad, lanes), images, filters, widened ? 1 : lanes, false);
  return std::get<1>(grads).unflatten_symint(0, {lanes, sizes[1]});
}

Tensor in_pieces(const Arguments& a, Tensor (*gradient)(const Arguments&)) {
  const SymInt most = most_lanes(a.x, product(a.grad.sym_sizes().slice(1)));
  const SymInt lanes = count_lanes(listed<Pullback>(a));
  return in_lanes_of(most, listed<Pullback>(a), [&](const Tensors& piece) {
    const Tensor found = gradient({named<Pullback>(piece), a.options, a.wanted, a.differentiable});
    // A gradient that all lanes share is still joined from one piece for each.
    return Tensors{count_lanes(piece) == lanes ? found : expand_lanes(found, count_lanes(piece))};
  })[0];
}

Tensor portable_weight_gradient(const Arguments& a) {
  return patches_pay(a, a.options) ? weight_gradient_by_patches(a, a.options)
                                   : in_pieces(a, weight_gradient_by_groups);
}

// Whatever `grads` still lacks.
Affine<> completed(const Arguments& a, Affine<> grads) {
  if (a.wanted.x && !grads.x.defined()) grads.x = in_pieces(a, portable_input_gradient);
  if (a.wanted.weight && !grads.weight.defined()) grads.weight = portable_weight_gradient(a);
  if (a.wanted.bias) {
    Dims summed = dim_range(2, a.grad.dim());
    summed[0] = 1;
    grads.bias = a.grad.sum(summed);
  }
  return grads;
}

template <bool differentiable>
Affine<> portable_backward(const Pullback<>& tensors, const ConvolutionOptions& options,
                           Affine<bool> wanted) {
  return completed({tensors, options, wanted, differentiable}, {});
}

Affine<> kernel_backward(const Pullback<>& tensors, const ConvolutionOptions& options,
                         Affine<bool> wanted) {
  const Arguments a{tensors, options, wanted};

  const auto& window = a.options.window;
  const bool transposed = a.options.transposed;
  Affine<> grads;
  if (a.wanted.x) {
    grads.x = kernels::convolve(a.grad, a.weight, {}, window, !transposed, a.x.sizes().slice(3),
                                wants_interleaved(a.x, a.weight));
  }
  if (a.wanted.weight) {
    grads.weight = kernels::filter_gradient(transposed ? a.x : a.grad, transposed ? a.grad : a.x,
                                            window, a.weight.sizes().slice(3));
  }
  return completed(a, grads);
}

const std::string kBackwardArguments =
    c10::str("Tensor grad, Tensor x, Tensor weight, ", ConvolutionOptions::kSchema, ", int wanted");

const BilinearLayer& layer();

const Fused backward({.name = "convolution_backward",
                      .arguments = kBackwardArguments.c_str(),
                      .outputs = 3,
                      .kernel = Fused::typed<kernel_backward>,
                      .portable = Fused::typed<portable_backward<false>>,
                      .primitive = Fused::typed<portable_backward<true>>,
                      .derivative = by_formula_of<layer, &BilinearLayer::backward_derivative>,
                      .tangent = by_formula_of<layer, &BilinearLayer::backward_tangent>});

Tensors derivative(const Saved<Affine>& saved) {
  return saved.call_pooled(backward, layer().rows, saved.grads.y, saved.inputs.x,
                           saved.inputs.weight, saved.option<ConvolutionOptions>("stride"),
                           saved.needs);
}

Affine<bool> keeps(Affine<bool>) { return {.x = true, .weight = true}; }

const std::string kArguments =
    c10::str("Tensor x, Tensor weight, Tensor? bias, ", ConvolutionOptions::kSchema);

const Fused forward({.name = "convolution",
                     .arguments = kArguments.c_str(),
                     .outputs = 1,
                     .kernel = Fused::typed<kernel>,
                     .portable = Fused::typed<portable>,
                     .derivative = Fused::derived<derivative>,
                     .tangent = by_formula_of<layer, &BilinearLayer::tangent>,
                     .keeps_inputs = Fused::kept<keeps>});

const BilinearLayer& layer() {
  constexpr int64_t kImages = 0, kParameter = Rows::kParameter;
  static const Rows rows{
      Rows::of(Pullback<int64_t>{.grad = kImages, .x = kImages, .weight = kParameter}),
      Rows::of(Affine<int64_t>{.x = kImages, .weight = kParameter, .bias = kParameter})};
  static const BilinearLayer formulas{forward, backward, rows, 1};
  return formulas;
}

std::optional<Tensor> convolution(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                  const ConvolutionOptions& given) {
  const auto options = given.for_dims(weight.dim() - 2);
  const auto shape = options.output_shape(x, weight);
  if (!shape || (bias.defined() && bias.sym_sizes() != c10::SymIntArrayRef((*shape)[1]))) {
    Call::current().probe();
    return std::nullopt;
  }
  if (const auto zeros = bias.defined() ? std::nullopt : known_zeros(x, weight, *shape))
    return zeros;
  // Some of PyTorch's kernels refuse a bias of another dtype, and the others cast it.
  const bool mixed = bias.defined() && bias.scalar_type() != x.scalar_type();
  if (mixed) Call::current().probe();
  return forward(x, weight, cast(bias, x.scalar_type()), options)[0];
}

std::optional<Affine<>> convolution_backward(const Pullback<>& tensors,
                                             const IValue& /*bias_sizes*/,
                                             const ConvolutionOptions& given, Affine<bool> wanted) {
  const auto& [grad, x, weight] = tensors;
  const auto options = given.for_dims(weight.dim() - 2);
  const auto shape = options.output_shape(x, weight);
  if (!shape) {
    Call::current().probe();
    return std::nullopt;
  }
  RULE_CHECK(
      grad.sym_sizes() == c10::SymIntArrayRef(*shape) && grad.scalar_type() == x.scalar_type(),
      "the gradient does not have the output's shape and dtype");
  const auto differentiate = [&](const Tensors& each) {
    return backward(named<Pullback>(each), options, wanted);
  };
  const Tensors all = listed(tensors);
  return named<Affine>(in_last_backward(grad_level(x)) ? run_unrecorded(differentiate, all)
                                                       : differentiate(all));
}

// The same, in front: there it can stay out of the graph that torch.func.grad has no use for.
void under_vmap(Call& call) {
  count_transforms(Transform::kVmap) == 0 ? call.stock()
                                          : adapter::boxed<convolution_backward>(call);
}

}  // namespace

RULES(rules) {
  rules.decompose<convolution>("convolution", "_convolution");
  rules.decompose<convolution_backward>("convolution_backward");
  rules.handle(Kind::kRewrite, under_vmap, {"convolution_backward"});
}

}  // namespace batchrules
