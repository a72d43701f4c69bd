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

// The dimensions from the outermost in. Those before `first`, and those that take no steps, stay.
Dims order_in_memory(const Tensor& tensor, int64_t first = 0) {
  Dims order = dim_range(0, tensor.dim()), places;
  for (int64_t dim = first; dim < tensor.dim(); ++dim) {
    if (tensor.sym_size(dim) > 1 && tensor.sym_stride(dim) != 0) places.push_back(dim);
  }
  Dims sorted = places;
  std::ranges::stable_sort(
      sorted, [&](int64_t a, int64_t b) { return tensor.sym_stride(a) > tensor.sym_stride(b); });
  for (size_t i = 0; i < places.size(); ++i) order[places[i]] = sorted[i];
  return order;
}

Tensor in_order(const Tensor& tensor, const Dims& order) {
  if (std::ranges::is_sorted(order)) return tensor.contiguous();
  Dims back(order.size());
  SymInt step = 1;
  bool dense = true;
  for (int64_t i = std::ssize(order) - 1; i >= 0; --i) {
    back[order[i]] = i;
    dense = dense && (tensor.sym_size(order[i]) == 1 || tensor.sym_stride(order[i]) == step);
    step *= tensor.sym_size(order[i]);
  }
  return dense ? tensor : tensor.permute(order).contiguous().permute(back);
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
    const Tensor all = result.batch_first();
    value = Batched::first(in_order(all, order_in_memory(all, 1))).wrap();
  }
}

Tensor laid_out_as(const Tensor& result, const Tensor& other) {
  return other.is_contiguous() ? result.contiguous() : in_order(result, order_in_memory(other));
}

Tensor in_format(const Tensor& result, at::MemoryFormat format) {
  if (format == at::MemoryFormat::Contiguous) return result.contiguous();
  Dims order = dim_range(0, result.dim());
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return in_order(result, order);
}

}  // namespace batchrules
