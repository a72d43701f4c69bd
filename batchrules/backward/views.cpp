#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// Windows [B, ..., count, ..., size] -> their sum, [B, *sizes].
Batched unfold_backward(const Batched& grad, const Shape& sizes, int64_t dim, int64_t size,
                        int64_t step) {
  dim = c10::maybe_wrap_dim(dim, std::ssize(sizes));
  RULE_EXPECT(sizes.empty() || grad.dim() == std::ssize(sizes) + 1,
              "the gradient must have one dimension more than the input");
  if (sizes.empty()) return Batched::first(grad.at_least_1d().batch_first().sum(1));
  return Batched::first(at::unfold_backward_symint(
      grad.batch_first(), concat({batch_size()}, sizes), dim + 1, size, step));
}

}  // namespace

RULES(rules) {
  rules.add<unfold_backward>("unfold_backward");
  rules.composite({"cummaxmin_backward"});
}

}  // namespace batchrules
