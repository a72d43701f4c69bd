// Operators that only cut, join or rearrange tensors.
#include <ATen/native/TypeProperties.h>

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// Each block is padded to the full width, and the rows are joined.
Tensor block_diag(const Tensors& tensors) {
  const ScalarType dtype = at::native::result_type(tensors);
  Tensors blocks;
  SymInt width = 0, left = 0;
  for (const auto& tensor : tensors) {
    RULE_EXPECT(tensor.dim() <= 2, "expected tensors of at most 2 dimensions");
    blocks.push_back(at::atleast_2d(cast(tensor, dtype)));
    width += blocks.back().sym_size(1);
  }
  for (auto& block : blocks) {
    const SymInt before = std::exchange(left, left + block.sym_size(1));
    block = at::constant_pad_nd_symint(block, {before, width - left});
  }
  return at::cat(blocks);
}

// A sample without dimensions takes dim 0 or -1, and stays as it is.
void squeeze(Call& call) {
  const Tensor self = call[0].toTensor();
  if (self.dim() > 0) return call.stock();
  call.probe();
  call.finish({self.alias()});
}

// (self, size, ...)
void expand(Call& call) {
  const auto sizes = call[1].toListRef();
  for (int64_t dim = 0; dim < std::ssize(sizes) - call[0].toTensor().dim(); ++dim) {
    RULE_EXPECT(!sizes[dim].isInt() || sizes[dim].toInt() >= 0, "a new dimension needs a size");
  }
  if (batch_size().maybe_as_int() != 0) return call.stock();
  // PyTorch's rule views the tensor first, which forgets the strides of an empty batch. Forward
  // mode needs a view's tangent to keep them.
  call.probe();
  const c10::impl::ExcludeDispatchKeyGuard physical(c10::DispatchKey::FuncTorchBatched);
  const Tensor all = Batched::unwrap(call[0].toTensor()).aligned(std::ssize(sizes));
  call.finish({Batched::first(all.expand_symint(concat({0}, call[1].toSymIntVector()))).wrap()});
}

Tensor copy(const Tensor& self, const Tensor& source, bool non_blocking) {
  return source.expand_as(self).to(self.options(), non_blocking, /*copy=*/true);
}

// Older releases have no rule for the view itself, which an outer vmap would need.
Batched reinterpret(const Batched& self, ScalarType dtype) {
  RULE_EXPECT(self.dim() > 0 || self.value.itemsize() == c10::elementSize(dtype),
              "a tensor without dimensions cannot change the size of its element");
  const Tensor packed = self.batch_first().clone(at::MemoryFormat::Contiguous);
  return Batched::first(at::view_copy(packed, dtype));
}

Tensor zero(const Tensor& self) { return at::zeros_like(self); }

Tensors unsafe_split(const Tensor& self, const Shape& sizes, int64_t dim) {
  return self.split_with_sizes_symint(sizes, dim);
}

// Handlers see dense tensors only.
Tensor already_dense(const Tensor& self, std::optional<ScalarType> dtype) {
  return cast(self, dtype.value_or(self.scalar_type()));
}

}  // namespace

RULES(rules) {
  rules.rewrite<already_dense>("to_dense");
  rules.decompose<block_diag>("block_diag");
  rules.decompose<unsafe_split>("unsafe_split_with_sizes");
  rules.composite({"column_stack", "_chunk_cat", "diagflat", "moveaxis.int", "narrow.Tensor",
                   "tensor_split.tensor_indices_or_sections", "native_channel_shuffle", "_pad_enum",
                   "flatten_dense_tensors", "unflatten_dense_tensors", "_shape_as_tensor",
                   "_dim_arange", "chalf"});
  rules.handle(Kind::kDecomposition, squeeze, {"squeeze.dim", "squeeze.dims"});
  rules.handle(Kind::kRule, expand, {"expand", "expand_copy"});
  // What functionalization turns views and writes into.
  rules.decompose<copy>("copy");
  rules.decompose<zero>("zero");
  rules.add<reinterpret>("view_copy.dtype");
  rules.composite({"select_copy.int", "slice_copy.Tensor", "split_copy.Tensor", "detach_copy",
                   "view_as_real_copy", "view_as_complex_copy", "_conj_copy"});
}

}  // namespace batchrules
