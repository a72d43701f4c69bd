// Convolution in one to three dimensions, plain or transposed.
#pragma once

#include "batchrules/core/fused.h"
#include "batchrules/kernels/convolution.h"

namespace batchrules {

// The arguments that follow the tensors in aten::convolution.
struct ConvolutionOptions {
  static constexpr const char* kSchema =
      "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int "
      "groups";
  // Reads them, with one value for each of `dims` spatial dimensions.
  ConvolutionOptions(std::span<const IValue> values, int64_t dims);
  void append_to(Stack& arguments) const;

  // One sample's output, or nothing if PyTorch's kernels should judge these arguments.
  std::optional<Shape> output_shape(const Tensor& x, const Tensor& weight) const;
  // For spatial sizes and filter sizes.
  Shape output_sizes(c10::SymIntArrayRef sizes, c10::SymIntArrayRef filter) const;

  kernels::Window window;
  bool transposed;
  Dims output_padding;
};

// oneDNN's channels-last kernels read 16-bit channels in pairs, even across the edge of a group,
// where a NaN of one lane would reach the next. This makes such operands contiguous.
Tensor without_pairing(const Tensor& groups);
// Lanes as groups: [L, N, C, *S] -> [N, L * C, *S], and back.
Tensor lanes_to_channels(const Tensor& images, const SymInt& lanes);
Tensor channels_to_lanes(const Tensor& images, const SymInt& lanes);

// As in the plain layer, results are channels-last if the input or the weight is.
bool wants_interleaved(const Tensor& x, const Tensor& weight);

}  // namespace batchrules
