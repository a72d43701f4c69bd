#include "batchrules/layers/convolution_options.h"

namespace batchrules {

ConvolutionOptions::ConvolutionOptions(std::span<const IValue> values) {
  auto next = values.begin();
  const auto fixed = [](const SymInt& value) { return value.guard_int(__FILE__, __LINE__); };
  const auto list = [&] {
    Dims all;
    for (const auto& value : adapter::from_value<Shape>(*next++)) all.push_back(fixed(value));
    return all;
  };
  window.stride = list();
  window.padding = list();
  window.dilation = list();
  transposed = next++->toBool();
  output_padding = list();
  window.groups = fixed(next->toSymInt());
}

ConvolutionOptions ConvolutionOptions::for_dims(int64_t dims) const {
  ConvolutionOptions all = *this;
  for (Dims* each :
       {&all.window.stride, &all.window.padding, &all.window.dilation, &all.output_padding}) {
    if (each->size() == 1 && dims > 1) *each = Dims(dims, each->front());
  }
  return all;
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

}  // namespace batchrules
