#include "batchrules/core/result_layout.h"

#include "batchrules/core/batched.h"

namespace batchrules {
namespace {

// Whether a sample has dimensions on both sides of the batch in memory.
bool is_split(const Batched& result) {
  const Tensor& value = result.value;
  if (!result.batched() || value.dim() < 3 || value.layout() != at::kStrided ||
      value.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    return false;
  }
  const auto sizes = value.sizes(), strides = value.strides();
  const int64_t step = strides[*result.batch_dim];
  bool inside = false, outside = false;
  for (int64_t dim = 0; dim < value.dim(); ++dim) {
    inside |= sizes[dim] > 1 && strides[dim] < step;
    outside |= sizes[dim] > 1 && strides[dim] > step;
  }
  return sizes[*result.batch_dim] > 1 && inside && outside;
}

// [B, *S] -> a copy with B outermost, and the other dimensions in the order that they had.
Tensor batch_outermost(const Tensor& value) {
  Dims order = dim_range(0, value.dim()), back(value.dim());
  std::stable_sort(order.begin() + 1, order.end(),
                   [&](int64_t a, int64_t b) { return value.stride(a) > value.stride(b); });
  for (int64_t dim = 0; dim < value.dim(); ++dim) back[order[dim]] = dim;
  return value.permute(order).contiguous().permute(back);
}

}  // namespace

bool inherits_layout(const c10::OperatorHandle& op) {
  if (op.schema().hasAnyAliasInfo()) return false;
  const std::string& name = op.schema().name();
  if (op.hasTag(at::Tag::pointwise) || name.ends_with("_like")) return true;
  for (const char* each :
       {"_to_copy", "flip", "native_dropout", "_prelu_kernel", "log_sigmoid_forward", "hardswish",
        "floor_divide", "fill", "bernoulli", "glu", "sort", "index", "index_put", "complex",
        "polar", "constant_pad_nd"}) {
    if (name == c10::str("aten::", each)) return true;
  }
  return false;
}

void separate_samples(Call& call) {
  for (auto& value : call.values()) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const Batched result = Batched::unwrap(value.toTensor());
    if (!is_split(result)) continue;
    const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::FuncTorchBatched);
    value = Batched::first(batch_outermost(result.batch_first())).wrap();
  }
}

}  // namespace batchrules
