// Memory formats and strides, which speak of one sample and not of the whole batch.
#include "batchrules/forward/layout.h"

#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"
#include "batchrules/forward/in_place.h"

namespace batchrules {

using at::MemoryFormat;

namespace {

void create_like(Call& call) {
  in_memory_format(call, [&] { call.stock(); });
}

// How many storage positions lie between the first element and the last, both included.
SymInt extent(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides) {
  if (product(sizes) == 0) return 0;
  SymInt last = 0;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  return last + 1;
}

// Whether each new dimension that moves at all runs along a dimension of `self` of its own.
bool follows_dims(const Tensor& self, const Shape& sizes, const Shape& strides) {
  Dims unused = dim_range(0, self.dim());
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] <= 1 || strides[i] == 0) continue;
    const auto match = std::find_if(unused.begin(), unused.end(), [&](int64_t dim) {
      return self.sym_stride(dim) == strides[i] && self.sym_size(dim) >= sizes[i];
    });
    if (match == unused.end()) return false;
    unused.erase(match);
  }
  return true;
}

// Where samples are interleaved in storage, a position within a sample's span may be another's.
// The new layout starts `shift` positions after the sample, and must lie within that span.
void require_own_elements(const Tensor& self, const Shape& sizes, const Shape& strides,
                          const SymInt& shift) {
  const Batched all = Batched::unwrap(self);
  const SymInt step = all.value.sym_stride(*all.batch_dim);
  const SymInt room = extent(self.sym_sizes(), self.sym_strides());
  if (batch_size() <= 1 || step == 0 || step >= room) return;
  if (shift == 0 && follows_dims(self, sizes, strides)) return;
  Tensor own;
  without_transforms([&] {
    own = at::zeros_symint({room}, at::kBool);
    own.as_strided_symint(self.sym_sizes(), self.sym_strides()).fill_(true);
    own = own.as_strided_symint(sizes, strides, shift);
  });
  require_all(own, "the size and stride reach memory outside the sample");
}

// (self, size, stride, offset). PyTorch's rule checks the span.
void as_strided(Call& call) {
  const Tensor self = call[0].toTensor();
  call.stock();
  const Tensor& view = call[0].toTensor();
  if (view.sym_numel() == 0) return;
  require_own_elements(self, view.sym_sizes().vec(), view.sym_strides().vec(),
                       view.sym_storage_offset() - self.sym_storage_offset());
}

void as_strided_(const Tensor& self, const Shape& sizes, const Shape& strides,
                 const std::optional<SymInt>& given_offset) {
  RULE_EXPECT(sizes.size() == strides.size(), "size and stride must have the same length");
  const Tensor all = Batched::unwrap(self).batch_first();
  const SymInt batch = all.sym_size(0), step = all.sym_stride(0);
  const SymInt offset = given_offset.value_or(all.sym_storage_offset());
  const SymInt shift = offset - all.sym_storage_offset();
  const SymInt room = extent(self.sym_sizes(), self.sym_strides()), needed = extent(sizes, strides);
  RULE_CHECK(needed == 0 || (shift >= 0 && shift + needed <= room), "size ", sizes, " and stride ",
             strides, " reach memory outside the sample");
  if (needed != 0) require_own_elements(self, sizes, strides, shift);
  rebind(self, all.as_strided_symint(concat({batch}, sizes), concat({step}, strides), offset));
}

// PyTorch's rules reshape the tensor under the sample, which may be the caller's whole batch.
void become_view(Call& call) {
  const Tensor self = call[0].toTensor();
  const Tensor view = out_of_place(call, self);
  const c10::impl::ExcludeDispatchKeyGuard physical(c10::DispatchKey::FuncTorchBatched);
  rebind(self, Batched::unwrap(view).batch_first());
  call.finish({self});
}

// Each sample keeps its leading elements, so one that grows needs new memory.
void resize_(const Tensor& self, const Shape& sizes, std::optional<MemoryFormat> format) {
  RULE_EXPECT(std::ranges::all_of(sizes, [](const SymInt& size) { return size >= 0; }),
              "a size is negative");
  RULE_CHECK(format.value_or(MemoryFormat::Contiguous) == MemoryFormat::Contiguous,
             "vmap resizes to the contiguous memory format only");
  const Batched given = Batched::unwrap(self);
  RULE_CHECK(!innermost_value(self).requires_grad(), "cannot resize variables that require grad");
  if (given.sizes() == sizes) return;
  RULE_CHECK(given.value.sym_numel() == 0 || self.is_contiguous(),
             "vmap resizes contiguous samples only");
  const SymInt batch = batch_size(), count = product(sizes), present = given.numel();
  Tensor rows = given.batch_first().reshape_symint({batch, present});
  rows = count <= present ? rows.narrow_symint(1, 0, count)
                          : at::constant_pad_nd_symint(rows, {0, count - present});
  rebind(self, rows.view_symint(concat({batch}, sizes)));
}

void resize_as_(const Tensor& self, const Tensor& other, std::optional<MemoryFormat> format) {
  if (is_batched(self)) return resize_(self, other.sym_sizes().vec(), format);
  self.resize__symint(other.sym_sizes(), format);
}

void detach_(const Tensor& self) { rebind(self, Batched::unwrap(self).batch_first().detach()); }

// The imaginary part of a conjugate is such a view.
Batched neg_view(const Batched& self) { return {at::_neg_view(self.value), self.batch_dim}; }

}  // namespace

// [B, N, C, *S] is channels-last in each sample if [B, N, *S, C] is contiguous.
void in_memory_format(Call& call, Action rule) {
  const auto place = call.schema().argumentIndexWithName("memory_format");
  if (!place) return rule();
  IValue& argument = call[*place];
  const auto format = argument.isNone() ? MemoryFormat::Preserve : argument.toMemoryFormat();
  if (format == MemoryFormat::Preserve) return rule();
  const Batched self = Batched::unwrap(call[0].toTensor());
  if (format == MemoryFormat::Contiguous) {
    call[0] = self.like(self.batch_first()).wrap();
    return rule();
  }
  const int64_t rank = format == MemoryFormat::ChannelsLast ? 4 : 5;
  RULE_EXPECT(self.dim() == rank, format, " needs a tensor of ", rank, " dimensions");
  argument = MemoryFormat::Contiguous;
  call[0] = self.like(self.batch_first().movedim(self.physical(1), -1)).wrap();
  rule();
  const Batched result = Batched::unwrap(call[0].toTensor());
  call[0] = result.like(result.batch_first().movedim(-1, result.physical(1))).wrap();
}

RULES(rules) {
  rules.handle(Kind::kRule, create_like,
               {"_to_copy", "clone", "empty_like", "zeros_like", "ones_like", "full_like"});
  rules.handle(Kind::kRule, as_strided, {"as_strided"});
  rules.handle(Kind::kDecomposition, become_view,
               {"squeeze_", "squeeze_.dim", "squeeze_.dims", "unsqueeze_", "transpose_", "t_"});
  rules.add<resize_>("resize_");
  rules.add<resize_as_>("resize_as_");
  rules.add<as_strided_>("as_strided_");
  rules.add<detach_>("detach_");
  rules.add<neg_view>("_neg_view");
}

}  // namespace batchrules
