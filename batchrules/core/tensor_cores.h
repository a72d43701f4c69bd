#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

namespace batchrules {

// Whether the tensor lies on a card of compute capability 8 or more, which multiplies bfloat16 and
// TF32. This hook is the only way to ask without CUDA's headers. A fake tensor may have no card.
inline bool is_on_ampere_or_later(const at::Tensor& tensor) {
  if (!tensor.is_cuda() || !at::hasCUDA()) return false;
  const c10::DeviceGuard guard(tensor.device());
  return at::detail::getCUDAHooks().supportsBFloat16ConvolutionWithCuDNNv8();
}

}  // namespace batchrules
