// What the kernels of a device offer, and how much they take in one call. A folded batch can pass
// limits that no sample comes near. opinfo/_cuda_demands.py lists them with their sources.
#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// The most blocks along the second or third side of a CUDA grid.
constexpr int64_t kGridSide = 65535;

// How many items of `size` stay within `limit`, and at least one.
inline SymInt how_many(const SymInt& size, const SymInt& limit) {
  return (limit / size.max(1)).max(1);
}
// How many samples of `elements` each a kernel that counts in 32 bits takes. The CPU's do not.
SymInt int32_samples(const Tensor& like, const SymInt& elements);

// Whether the operator, named as in "aten::relu", has a kernel of its own for this tensor.
bool has_kernel(const char* name, const Tensor& tensor);

// Runs a rule on at most `most` samples at a time, and joins the batched results.
void in_batches_of(const SymInt& most, Call& call, c10::function_ref<void(Call&)> rule);
// The same for a function of lanes.
Tensors in_lanes_of(const SymInt& most, const Tensors& tensors, TensorFunction function);

}  // namespace batchrules
