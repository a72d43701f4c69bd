#include "batchrules/forward/ctc.h"

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// -> [T, B, N, C]
void ctc_loss_backward(Call& call) {
  fold_sequences(call);
  // The CUDA kernel ignores its stride.
  IValue& losses = call[*call.schema().argumentIndexWithName("neg_log_likelihood")];
  losses = losses.toTensor().contiguous();
  call.dispatch();
  call[0] = Batched::unfolded(call[0].toTensor(), 1).contiguous().wrap();
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRule, ctc_loss_backward, {"_ctc_loss_backward", "_ctc_loss_backward.Tensor"});
}

}  // namespace batchrules
