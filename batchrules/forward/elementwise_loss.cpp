#include "batchrules/core/elementwise_loss.h"

namespace batchrules {
namespace {

// [B, *S] -> [B].
Tensor reduced(const Batched& losses, int64_t reduction) {
  if (reduction == at::Reduction::None || losses.dim() == 0) return losses.wrap();
  const Tensor all = losses.batch_first();
  const Dims sample = dim_range(1, all.dim());
  return Batched::first(reduction == at::Reduction::Sum ? all.sum(sample) : all.mean(sample))
      .wrap();
}

// (self, target, reduction, ...)
void regression(Call& call) {
  const int64_t reduction = take_reduction(call, 2);
  call.finish({reduced(run_elementwise(call), reduction)});
}

void huber(Call& call) {
  const Batched self = Batched::unwrap(call[0].toTensor());
  const int64_t reduction = take_reduction(call, 2);
  call.finish({reduced(in_dtype_of(self, run_elementwise(call)), reduction)});
}

// (self, target, weight, reduction)
void binary_cross_entropy(Call& call) {
  const Batched self = Batched::unwrap(call[0].toTensor());
  RULE_EXPECT(call[1].toTensor().scalar_type() == self.dtype(), "the dtypes must agree");
  match_to_input(call[1], self);
  const Batched weight = take_weight(call, 2, self);
  const int64_t reduction = take_reduction(call, 3);
  call.finish({reduced(weighted(run_elementwise(call), weight), reduction)});
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRule, regression, {"mse_loss", "smooth_l1_loss"});
  rules.handle(Kind::kRule, huber, {"huber_loss"});
  rules.handle(Kind::kRule, binary_cross_entropy, {"binary_cross_entropy"});
}

}  // namespace batchrules
