// The multi-class margin losses give one loss a row, so B joins the rows.
#pragma once

#include "batchrules/core/rules.h"

namespace batchrules {

// The shape of the scores: [N, C], [C] or [].
struct ScoreRows {
  explicit ScoreRows(const Batched& scores)
      : count(scores.dim() == 2 ? scores.size(0) : 1),
        classes(scores.dim() > 0 ? scores.size(-1) : 1),
        dtype(scores.dtype()) {
    RULE_EXPECT(scores.dim() <= 2 && classes > 0, "expected a vector or matrix of scores");
  }

  // Like the scores -> [B * N, C]
  Tensor matrix(const Batched& each) const {
    return each.expanded().reshape_symint({batch_size() * count, classes});
  }
  // [N] or [] -> [B, N]
  Tensor column(const Batched& each) const {
    RULE_EXPECT(each.dim() <= 1 && each.numel() == count, "expected one element for each row");
    return each.expanded().reshape_symint({batch_size(), count});
  }
  // The weight [C] of each row's target [B, N] -> [B, N]
  Tensor weights(const Batched& weight, const Tensor& targets) const {
    RULE_EXPECT(weight.dim() <= 1 && weight.numel() == classes && weight.dtype() == dtype,
                "expected one weight for each class, with the dtype of the scores");
    return weight.at_least_1d().expanded().gather(1, targets);
  }

  SymInt count, classes;
  ScalarType dtype;
};

}  // namespace batchrules
