// What the forward and backward rules of nll_loss and nll_loss2d share. One sample is scores
// [N, C, *S] and targets [N, *S], where S is empty or, with `image`, [H, W]. Scores may also be
// [C].
#pragma once

#include "batchrules/core/indices.h"
#include "batchrules/core/rules.h"

namespace batchrules {

struct ClassLoss {
  ClassLoss(const Batched& scores, const Batched& target, const Batched& weight, int64_t reduction,
            SymInt ignore_index, bool image);

  // The weight that PyTorch's kernel can take: absent unless the samples share it.
  Tensor shared_weight() const { return weight.batched() ? Tensor() : weight.value; }
  // [B, N, *S]: each target's class weight, 1 without weights, and 0 where it is ignored.
  Tensor target_weights(ScalarType dtype) const;

  Batched weight;
  SymInt ignore_index, classes;
  Tensor targets;  // [B, N, *S]
};

}  // namespace batchrules
