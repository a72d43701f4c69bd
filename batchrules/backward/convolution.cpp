#include "batchrules/backward/convolution.h"

#include "batchrules/core/rules.h"
#include "batchrules/forward/convolution.h"

namespace batchrules {
namespace {

struct Arguments {
  explicit Arguments(std::span<const IValue> values)
      : grad(values[0].toTensor()),
        x(values[1].toTensor()),
        weight(values[2].toTensor()),
        options(values.subspan(3), x.dim() - 3),
        wanted(values[9].toInt()) {}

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

  Tensor grad, x, weight;
  ConvolutionOptions options;
  Mask wanted;
};

// A tensor of this shape that takes no memory.
Tensor shape_only(const Tensor& like, SymInt first, SymInt second, c10::SymIntArrayRef rest) {
  return at::zeros({}, like.options()).expand_symint(concat({first, second}, rest));
}

Tensor portable_input_gradient(const Arguments& a) {
  const auto sizes = a.x.sym_sizes();
  const SymInt lanes = count_lanes({a.grad, a.weight});
  if (a.weight.sym_size(0) == 1) {
    const Tensor images = a.x.sym_size(0) == lanes
                              ? a.x.detach().flatten(0, 1)
                              : shape_only(a.x, lanes * sizes[1], sizes[2], sizes.slice(3));
    return std::get<0>(a.native(a.grad.flatten(0, 1), images, one_lane(a.weight), 1, true))
        .unflatten_symint(0, {lanes, sizes[1]});
  }
  const Tensor images = shape_only(a.x, sizes[1], lanes * sizes[2], sizes.slice(3));
  return channels_to_lanes(
      std::get<0>(a.native(lanes_to_channels(a.grad, lanes), images,
                           without_pairing(a.weight.flatten(0, 1)), lanes, true)),
      lanes);
}

Tensor portable_weight_gradient(const Arguments& a) {
  const auto sizes = a.weight.sym_sizes();
  const SymInt lanes = count_lanes({a.grad, a.x});
  const Tensor filters = shape_only(a.x, lanes * sizes[1], sizes[2], sizes.slice(3));
  // One input for all lanes needs only more output channels.
  const bool widened =
      a.x.sym_size(0) == 1 && a.options.window.groups == 1 && !a.options.transposed;
  const Tensor images = widened ? one_lane(a.x) : lanes_to_channels(a.x, lanes);
  const auto grads =
      a.native(lanes_to_channels(a.grad, lanes), images, filters, widened ? 1 : lanes, false);
  return std::get<1>(grads).unflatten_symint(0, {lanes, sizes[1]});
}

// Whatever `grads` still lacks.
Tensors completed(const Arguments& a, Tensors grads) {
  if (has(a.wanted, 0) && !grads[0].defined()) grads[0] = portable_input_gradient(a);
  if (has(a.wanted, 1) && !grads[1].defined()) grads[1] = portable_weight_gradient(a);
  if (has(a.wanted, 2)) {
    Dims summed = dim_range(2, a.grad.dim());
    summed[0] = 1;
    grads[2] = a.grad.sum(summed);
  }
  return grads;
}

Tensors portable(std::span<const IValue> values) {
  return completed(Arguments(values), Tensors(3));
}

Tensors kernel(std::span<const IValue> values) {
  const Arguments a(values);

  const auto& window = a.options.window;
  const bool transposed = a.options.transposed;
  Tensors grads(3);
  if (has(a.wanted, 0)) {
    grads[0] = kernels::convolve(a.grad, a.weight, {}, window, !transposed, a.x.sizes().slice(3),
                                 wants_interleaved(a.x, a.weight));
  }
  if (has(a.wanted, 1)) {
    grads[1] = kernels::filter_gradient(transposed ? a.x : a.grad, transposed ? a.grad : a.x,
                                        window, a.weight.sizes().slice(3));
  }
  return completed(a, grads);
}

const std::string kArguments =
    c10::str("Tensor grad, Tensor x, Tensor weight, ", ConvolutionOptions::kSchema, ", int wanted");

const Fused fused({.name = "convolution_backward",
                   .arguments = kArguments.c_str(),
                   .outputs = 3,
                   .kernel = kernel,
                   .portable = portable});

using Gradients = std::optional<std::tuple<Tensor, Tensor, Tensor>>;

Gradients convolution_backward(const Tensor& grad, const Tensor& x, const Tensor& weight) {
  Call& call = Call::current();
  const ConvolutionOptions options(call.values().subspan(4), weight.dim() - 2);
  const auto shape = options.output_shape(x, weight);
  if (!shape) {
    call.probe();
    return std::nullopt;
  }
  RULE_CHECK(
      grad.sym_sizes() == c10::SymIntArrayRef(*shape) && grad.scalar_type() == x.scalar_type(),
      "the gradient does not have the output's shape and dtype");
  const auto differentiate = [&](const Tensors& tensors) {
    Stack arguments(tensors.begin(), tensors.end());
    options.append_to(arguments);
    arguments.emplace_back(to_mask(call[10].to<std::array<bool, 3>>()));
    return fused.call(std::move(arguments), false);
  };
  const Tensors tensors{grad, x, weight};
  const Tensors grads = in_last_backward(grad_level(x)) ? run_unrecorded(differentiate, tensors)
                                                        : differentiate(tensors);
  return std::tuple(grads[0], grads[1], grads[2]);
}

// The same, in front: there it can stay out of the graph that torch.func.grad has no use for.
Gradients under_vmap(const Tensor& grad, const Tensor& x, const Tensor& weight) {
  if (count_transforms(Transform::kVmap) == 0) return std::nullopt;
  return convolution_backward(grad, x, weight);
}

}  // namespace

Tensors convolution_derivative(const Saved& saved) {
  Stack arguments{saved.grads[0], saved.inputs[0], saved.inputs[1]};
  arguments.insert(arguments.end(), saved.options.begin(), saved.options.end() - 1);
  arguments.emplace_back(saved.needs);
  constexpr int64_t kParameter = Rows::kParameter;
  return saved.call_pooled(0b110, fused, {{0, 0, kParameter}, {0, kParameter, kParameter}},
                           std::move(arguments));
}

RULES(rules) {
  rules.decompose<convolution_backward>("convolution_backward");
  rules.rewrite<under_vmap>("convolution_backward");
}

}  // namespace batchrules
