#include "batchrules/forward/margin.h"

namespace batchrules {
namespace {

// The gradient of the reduced loss -> that of each row's, [B, N].
Tensor row_grads(const Batched& grad, const ScoreRows& rows, int64_t reduction) {
  if (reduction == at::Reduction::None && grad.dim() > 0) return rows.column(grad);
  RULE_EXPECT(grad.numel() == 1, "expected the gradient of one loss");
  const Tensor each = grad.expanded().reshape({-1, 1}).expand_symint({batch_size(), rows.count});
  return reduction == at::Reduction::Mean ? each / rows.count : each;
}

Batched shaped_like(const Batched& self, const Tensor& matrix) {
  return Batched::first(matrix.reshape_symint(concat({batch_size()}, self.sizes())));
}

Batched multi_margin_backward(const Batched& grad, const Batched& self, const Batched& target,
                              const Scalar& p, const Scalar& margin, const Batched& weight,
                              int64_t reduction) {
  const ScoreRows rows(self);
  const Tensor targets = rows.column(target);
  Tensor grads = row_grads(grad, rows, reduction);
  if (weight.defined()) grads = grads * rows.weights(weight, targets);
  return shaped_like(
      self, at::multi_margin_loss_backward(grads.flatten(), rows.matrix(self), targets.flatten(), p,
                                           margin, {}, at::Reduction::None));
}

Batched multilabel_margin_backward(const Batched& grad, const Batched& self, const Batched& target,
                                   int64_t reduction, const Batched& is_target) {
  const ScoreRows rows(self);
  const Tensor grads = row_grads(grad, rows, reduction).flatten();
  return shaped_like(
      self, at::multilabel_margin_loss_backward(grads, rows.matrix(self), rows.matrix(target),
                                                at::Reduction::None, rows.matrix(is_target)));
}

Tensor soft_margin_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                            int64_t reduction) {
  const Tensor each = -target * at::sigmoid(-target * self) * grad;
  return cast(reduction == at::Reduction::Mean ? each / self.sym_numel() : each,
              self.scalar_type());
}

}  // namespace

RULES(rules) {
  rules.add<multi_margin_backward>("multi_margin_loss_backward");
  rules.add<multilabel_margin_backward>("multilabel_margin_loss_backward");
  rules.decompose<soft_margin_backward>("soft_margin_loss_backward");
}

}  // namespace batchrules
