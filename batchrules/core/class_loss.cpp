#include "batchrules/core/class_loss.h"

namespace batchrules {

ClassLoss::ClassLoss(const Batched& scores, const Batched& target, const Batched& weight,
                     int64_t reduction, SymInt ignore_index, bool image)
    : weight(weight), ignore_index(std::move(ignore_index)) {
  const bool single = !image && scores.dim() == 1;
  RULE_EXPECT(single || scores.dim() == (image ? 4 : 2), "the input has the wrong rank");
  RULE_EXPECT(reduction >= 0 && reduction < at::Reduction::END, "the reduction is unknown");
  classes = scores.size(single ? 0 : 1);
  if (single) {
    RULE_EXPECT(target.dim() <= 1 && target.numel() == 1, "one row takes one target");
  } else {
    Shape expected = scores.sizes();
    expected.erase(expected.begin() + 1);
    RULE_EXPECT(target.sizes() == expected, "the target's shape does not match the input's");
  }
  RULE_EXPECT(target.dtype() == at::kLong || (!image && target.dtype() == at::kByte),
              "the target must be int64");
  RULE_EXPECT(!weight.defined() || (weight.dim() <= 1 && weight.numel() == classes &&
                                    weight.dtype() == scores.dtype()),
              "the weight must have the input's dtype, and one element for each class");
  // Widened, since ignore_index need not fit in a byte.
  targets = cast(target.at_least_1d().expanded(), at::kLong);
}

Tensor ClassLoss::target_weights(ScalarType dtype) const {
  const Tensor counted = targets != Scalar(ignore_index);
  if (!weight.defined()) return counted.to(dtype);
  const Tensor found = weight.at_least_1d().expanded().gather(1, (targets * counted).flatten(1));
  return at::where(counted, found.view_as(targets), 0);
}

}  // namespace batchrules
