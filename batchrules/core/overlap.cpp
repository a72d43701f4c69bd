#include "batchrules/core/overlap.h"

namespace batchrules {
namespace {

// The strides that count: vmap and the loop may differ in that of a dimension of size 1.
Dims steps(const Tensor& tensor) {
  Dims strides;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) strides.push_back(tensor.stride(dim));
  }
  return strides;
}

// Whether two dense samples share some of their memory, or all of it in another order.
bool overlap_in_part(const Tensor& a, const Tensor& b) {
  const Tensor under_a = innermost_value(a), under_b = innermost_value(b);
  if (!under_a.has_storage() || !under_b.has_storage() || !under_a.is_alias_of(under_b)) {
    return false;
  }
  for (const auto& each : {under_a, under_b}) {
    if (each.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || each.numel() == 0) return false;
  }
  if (!a.is_non_overlapping_and_dense() || !b.is_non_overlapping_and_dense()) return false;
  const auto bytes = [](const Tensor& each) {
    const int64_t begin = each.storage_offset() * each.element_size();
    return std::pair(begin, begin + each.numel() * each.element_size());
  };
  const auto in_a = bytes(a), in_b = bytes(b);
  if (in_a == in_b) return steps(a) != steps(b);
  return in_a.first < in_b.second && in_b.first < in_a.second;
}

}  // namespace

void check_no_overlap(Call& call) {
  const auto overlaps = [&](const Tensor& each) {
    return overlap_in_part(call[0].toTensor(), each);
  };
  RULE_CHECK(!any_tensor(call.values().subspan(1), overlaps),
             "an argument shares part of its memory with the tensor that is written, as in "
             "x -= x[0]. Pass a clone() of it.");
}

}  // namespace batchrules
