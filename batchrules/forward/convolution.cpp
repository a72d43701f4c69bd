#include "batchrules/forward/convolution.h"

#include "batchrules/backward/convolution.h"
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

using adapter::from_value;

// With shared parameters the lanes are more images, and otherwise they are more groups.
Tensors portable(std::span<const IValue> arguments) {
  const Tensor x = arguments[0].toTensor(), weight = arguments[1].toTensor(),
               bias = from_value<Tensor>(arguments[2]);
  const ConvolutionOptions options(arguments.subspan(3), x.dim() - 3);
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
  if (x.sym_size(0) == 1 && options.window.groups == 1 && !options.transposed) {
    return {channels_to_lanes(convolve(one_lane(x), filters, shift, 1), lanes)};
  }
  return {channels_to_lanes(convolve(lanes_to_channels(x, lanes), filters, shift, lanes), lanes)};
}

Tensors kernel(std::span<const IValue> arguments) {
  const Tensor x = arguments[0].toTensor(), weight = arguments[1].toTensor();

  const ConvolutionOptions options(arguments.subspan(3), x.dim() - 3);
  const Shape sizes = options.output_sizes(x.sym_sizes().slice(3), weight.sym_sizes().slice(3));
  const Tensor y = kernels::convolve(x, weight, from_value<Tensor>(arguments[2]), options.window,
                                     options.transposed, C10_AS_INTARRAYREF_SLOW(sizes),
                                     wants_interleaved(x, weight));
  return y.defined() ? Tensors{y} : Tensors{};
}

const std::string kArguments =
    c10::str("Tensor x, Tensor weight, Tensor? bias, ", ConvolutionOptions::kSchema);

const Fused fused({.name = "convolution",
                   .arguments = kArguments.c_str(),
                   .outputs = 1,
                   .kernel = kernel,
                   .portable = portable,
                   .derivative = convolution_derivative,
                   .keeps_inputs = [](Mask) -> Mask { return 0b011; }});

std::optional<Tensor> convolution(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const ConvolutionOptions options(Call::current().values().subspan(3), weight.dim() - 2);
  const auto shape = options.output_shape(x, weight);
  if (!shape || (bias.defined() && bias.sym_sizes() != c10::SymIntArrayRef((*shape)[1]))) {
    Call::current().probe();
    return std::nullopt;
  }
  // Some of PyTorch's kernels refuse a bias of another dtype, and the others cast it.
  const bool mixed = bias.defined() && bias.scalar_type() != x.scalar_type();
  if (mixed) Call::current().probe();
  Stack arguments{x, weight, mixed ? bias.to(x.scalar_type()) : bias};
  options.append_to(arguments);
  return fused.call(std::move(arguments), false)[0];
}

}  // namespace

ConvolutionOptions::ConvolutionOptions(std::span<const IValue> values, int64_t dims)
    : transposed(values[3].toBool()) {
  const auto fixed = [](const SymInt& value) { return value.guard_int(__FILE__, __LINE__); };
  const auto read = [&](const IValue& list) {
    Dims all;
    for (const auto& value : from_value<Shape>(list)) all.push_back(fixed(value));
    return all.size() == 1 && dims > 1 ? Dims(dims, all[0]) : all;
  };
  window = {read(values[0]), read(values[1]), read(values[2]), fixed(values[5].toSymInt())};
  output_padding = read(values[4]);
}

void ConvolutionOptions::append_to(Stack& arguments) const {
  arguments.insert(arguments.end(), {window.stride, window.padding, window.dilation, transposed,
                                     output_padding, window.groups});
}

std::optional<Shape> ConvolutionOptions::output_shape(const Tensor& x, const Tensor& weight) const {
  const int64_t dims = weight.dim() - 2, groups = window.groups;
  const auto at_least = [&](const Dims& values, int64_t least) {
    return std::ssize(values) == dims && *std::min_element(values.begin(), values.end()) >= least;
  };
  if (dims < 1 || dims > 3 || x.dim() != weight.dim() || !x.is_floating_point() ||
      x.itemsize() == 1 || weight.scalar_type() != x.scalar_type() || x.sym_numel() == 0 ||
      weight.sym_numel() == 0 || !at_least(window.stride, 1) || !at_least(window.padding, 0) ||
      !at_least(window.dilation, 1) || !at_least(output_padding, 0) || groups < 1 ||
      weight.sym_size(0) % groups != 0 ||
      x.sym_size(1) != (transposed ? weight.sym_size(0) : weight.sym_size(1) * groups)) {
    return std::nullopt;
  }
  const Shape sizes = output_sizes(x.sym_sizes().slice(2), weight.sym_sizes().slice(2));
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t bound = transposed ? std::max(window.stride[d], window.dilation[d]) : 1;
    if (sizes[d] < 1 || output_padding[d] >= bound) return std::nullopt;
  }
  return concat({x.sym_size(0), transposed ? weight.sym_size(1) * groups : weight.sym_size(0)},
                sizes);
}

Shape ConvolutionOptions::output_sizes(c10::SymIntArrayRef sizes,
                                       c10::SymIntArrayRef filter) const {
  Shape output;
  for (size_t d = 0; d < sizes.size(); ++d) {
    const int64_t stride = window.stride[d];
    const SymInt reach = (filter[d] - 1) * window.dilation[d] + 1 - 2 * window.padding[d];
    output.push_back(transposed ? (sizes[d] - 1) * stride + reach + output_padding[d]
                                : (sizes[d] - reach + stride) / stride);
  }
  return output;
}

Tensor without_pairing(const Tensor& groups) {
  return groups.is_cpu() && groups.itemsize() < 4 ? groups.contiguous() : groups;
}

Tensor lanes_to_channels(const Tensor& images, const SymInt& lanes) {
  const Tensor groups = expand_lanes(images, lanes).transpose(0, 1).flatten(1, 2);
  return without_pairing(groups);
}

// Contiguous, as the loop's samples are: users go on to view them.
Tensor channels_to_lanes(const Tensor& images, const SymInt& lanes) {
  return images.unflatten_symint(1, {lanes, images.sym_size(1) / lanes})
      .transpose(0, 1)
      .contiguous();
}

bool wants_interleaved(const Tensor& x, const Tensor& weight) {
  const auto channels_last = [](const Tensor& lanes) {
    return lanes.select(0, 0).suggest_memory_format() != at::MemoryFormat::Contiguous;
  };
  return channels_last(x) || channels_last(weight);
}

RULES(rules) { rules.decompose<convolution>("convolution", "_convolution"); }

}  // namespace batchrules
