// Assertions that stay on the device. One fails if it fails for any sample.
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

void assert_async(Call& call) {
  const Tensor condition = call[0].toTensor();
  if (batch_levels(condition) == 0) return call.stock();
  RULE_EXPECT(condition.sym_numel() == 1, "expected a tensor of one element");
  without_transforms([&] {
    call[0] = innermost_value(condition).all();
    call.dispatch();
  });
}

}  // namespace

RULES(rules) { rules.handle(Kind::kRewrite, assert_async, {"_assert_async", "_assert_async.msg"}); }

}  // namespace batchrules
