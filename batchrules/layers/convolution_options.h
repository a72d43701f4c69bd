#pragma once

#include "batchrules/core/adapter.h"
#include "batchrules/kernels/convolution.h"

namespace batchrules {

// The arguments that follow the tensors in aten::convolution.
struct ConvolutionOptions {
  static constexpr const char* kSchema =
      "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, int "
      "groups";
  static constexpr size_t kValues = 6;

  explicit ConvolutionOptions(std::span<const IValue> values);
  // With one value for each of `dims` spatial dimensions, where one stands for all.
  ConvolutionOptions for_dims(int64_t dims) const;
  void append_to(Stack& arguments) const;

  // One sample's output, or nothing if PyTorch's kernels should judge these arguments.
  std::optional<Shape> output_shape(const Tensor& x, const Tensor& weight) const;
  // For spatial sizes and filter sizes.
  Shape output_sizes(c10::SymIntArrayRef sizes, c10::SymIntArrayRef filter) const;

  kernels::Window window;
  bool transposed;
  Dims output_padding;
};

}  // namespace batchrules
