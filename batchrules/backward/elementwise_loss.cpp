#include "batchrules/core/elementwise_loss.h"

namespace batchrules {
namespace {

// Turns the gradient of a mean, the first argument, into that of each of the input's elements.
void share_gradient(Call& call, size_t reduction) {
  if (take_reduction(call, reduction) != at::Reduction::Mean) return;
  const Batched grad = Batched::unwrap(call[0].toTensor());
  const Scalar count = call[1].toTensor().sym_numel();
  call[0] = Batched{grad.value / count, grad.batch_dim}.wrap();
}

// (grad, self, target, reduction, ...)
void regression(Call& call) {
  const Batched self = Batched::unwrap(call[1].toTensor());
  share_gradient(call, 3);
  call.finish({in_dtype_of(self, run_elementwise(call)).wrap()});
}

// (grad, self, target, weight, reduction)
void binary_cross_entropy(Call& call) {
  const Batched self = Batched::unwrap(call[1].toTensor());
  match_to_input(call[0], self);
  match_to_input(call[2], self);
  const Batched weight = take_weight(call, 3, self);
  share_gradient(call, 4);
  call.finish({weighted(run_elementwise(call), weight).wrap()});
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRule, regression,
               {"mse_loss_backward", "huber_loss_backward", "smooth_l1_loss_backward"});
  rules.handle(Kind::kRule, binary_cross_entropy, {"binary_cross_entropy_backward"});
}

}  // namespace batchrules
