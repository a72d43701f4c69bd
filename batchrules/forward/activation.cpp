#include "batchrules/core/pointwise.h"

namespace batchrules {
namespace {

// [B, ..., 2 * n, ...] -> [B, ..., n, ...].
Batched glu(const Batched& self, int64_t dim) {
  RULE_EXPECT(self.dim() > 0, "the input must have a dimension");
  return self.like(at::glu(self.batch_first(), self.physical(dim)));
}

}  // namespace

RULES(rules) {
  // clang-format off
  pointwise(rules, {
      "relu", "relu_", "threshold", "threshold_", "leaky_relu", "leaky_relu_", "elu", "elu_",
      "gelu", "gelu_", "silu", "silu_", "mish", "mish_", "softplus", "tanh", "tanh_",
      "sigmoid", "sigmoid_", "hardsigmoid", "hardsigmoid_", "hardswish", "hardswish_"});
  // clang-format on
  pointwise(rules, {"_prelu_kernel"}, {.expands = true});
  rules.add<glu>("glu");
}

}  // namespace batchrules
