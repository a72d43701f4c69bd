// PyTorch's definition checks the classes with item(), which fails under grad, and its batching
// rule does not check them at all.
#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"

namespace batchrules {
namespace {

// [*S] -> [*S, classes]
std::optional<Tensor> one_hot(const Tensor& self, int64_t classes) {
  if (batch_levels(self) == 0) return std::nullopt;
  RULE_EXPECT(self.scalar_type() == at::kLong, "expected classes of dtype int64");
  RULE_EXPECT(classes > 0 || (classes == -1 && self.sym_numel() > 0),
              "num_classes must be positive, or -1 with a tensor that is not empty");
  if (classes == -1) classes = agreed_size(self.max() + 1, 1);
  require_all(self.ge(0) & self.lt(classes),
              c10::str("class values must be non-negative and smaller than ", classes));
  return self.unsqueeze(-1).eq(at::arange(classes, self.options())).to(at::kLong);
}

}  // namespace

RULES(rules) { rules.rewrite<one_hot>("one_hot"); }

}  // namespace batchrules
