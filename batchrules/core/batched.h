// A tensor argument or result of a rule. In shape comments B is the batch and *S one sample's
// shape.
#pragma once

#include "batchrules/core/transforms.h"

namespace batchrules {

struct Batched {
  Tensor value;                      // Undefined for an absent optional argument.
  std::optional<int64_t> batch_dim;  // Absent where all samples share the value.

  // The batch is dimension `dim` of the value.
  static Batched at(Tensor value, int64_t dim) { return {std::move(value), dim}; }
  static Batched first(Tensor value) { return at(std::move(value), 0); }
  static Batched shared(Tensor value) { return {std::move(value), std::nullopt}; }
  // Undoes folded(dim): [..., B * n, ...] -> [..., B, n, ...].
  static Batched unfolded(const Tensor& value, int64_t dim = 0);
  static Batched unwrap(const Tensor& logical);
  Tensor wrap() const { return wrap_batched(value, batch_dim); }

  bool defined() const { return value.defined(); }
  bool batched() const { return batch_dim.has_value(); }
  ScalarType dtype() const { return value.scalar_type(); }

  // What one sample looks like. Dimensions may be negative, and are checked as the loop does.
  int64_t dim() const { return value.dim() - batched(); }
  SymInt size(int64_t dim) const;
  Shape sizes() const;
  SymInt numel() const { return product(sizes()); }

  // [B, *S] if batched, else [*S]. like() wraps a result of that form, and physical() gives the
  // place in it of a sample's dimension.
  Tensor batch_first() const;
  Batched like(Tensor result) const { return batched() ? first(result) : shared(result); }
  int64_t physical(int64_t dim) const { return c10::maybe_wrap_dim(dim, this->dim()) + batched(); }

  // These keep an absent tensor absent.
  Tensor lanes() const;                  // [B, *S] if batched, else [1, *S].
  Tensor expanded() const;               // [B, *S], as a view even if shared.
  Tensor folded(int64_t dim = 0) const;  // [..., B * S[dim], ...], sample by sample.
  // [B, 1, ..., *S] with `rank` dimensions after B if batched, else [*S]: ready to broadcast.
  Tensor aligned(int64_t rank) const;
  // A sample without dimensions becomes a row of one element.
  Batched at_least_1d() const;
  // With each sample contiguous. The loop's results are, and users go on to view them.
  Batched contiguous() const { return like(batch_first().contiguous()); }
};

}  // namespace batchrules
