// Families of operators that already treat a leading dimension as a batch.
#pragma once

#include "batchrules/core/rules.h"

namespace batchrules {

// Dimension 0 of every tensor and result counts independent items: [B, N, *] -> [B * N, *].
// Ranks stay as they are, so the kernel's own checks hold. A whole shape among the arguments is
// known by its name, `size` or `input_size`.
void fold_into_first(Call& call);

// Any number of leading dimensions may come before the last `rank` of the first argument.
// Every tensor gets B in front. An operator that writes its first argument is known by its schema.
struct Stacked {
  int64_t rank;
  void operator()(Call& call) const;
};

// Stacks of matrices [*, m, n] whose leading dimensions broadcast with each other.
class Stacks {
 public:
  explicit Stacks(const Tensors& matrices);
  // A logical tensor with `own` dimensions after its leading ones -> [B, *, ...], as a view.
  Tensor spread(const Tensor& logical, int64_t own) const;

 private:
  Shape leading_;
};

// Calls the operator on the physical arguments now in place. Each result is [B, *S], unless it is
// the written argument, whose logical tensor is `self`.
void dispatch_batch_first(Call& call, const IValue& self);

}  // namespace batchrules
