// Margin losses, and other losses that are defined by pointwise operators.
#include "batchrules/forward/margin.h"

namespace batchrules {
namespace {

// [B, N] -> [B, N] or [B]
Batched reduce_rows(const Tensor& losses, int64_t reduction, bool has_rows) {
  if (reduction == at::Reduction::None && has_rows) return Batched::first(losses);
  return Batched::first(reduction == at::Reduction::Mean ? losses.mean(1) : losses.sum(1));
}

Batched multi_margin(const Batched& self, const Batched& target, const Scalar& p,
                     const Scalar& margin, const Batched& weight, int64_t reduction) {
  const ScoreRows rows(self);
  const Tensor targets = rows.column(target);
  Tensor losses = at::multi_margin_loss(rows.matrix(self), targets.flatten(), p, margin, {},
                                        at::Reduction::None)
                      .view_as(targets);
  if (weight.defined()) losses = losses * rows.weights(weight, targets);
  return reduce_rows(losses, reduction, target.dim() > 0);
}

std::tuple<Batched, Batched> multilabel_margin(const Batched& self, const Batched& target,
                                               int64_t reduction) {
  const ScoreRows rows(self);
  RULE_EXPECT(target.at_least_1d().sizes() == self.at_least_1d().sizes(),
              "the target must have the shape of the scores");
  const auto [losses, is_target] = at::multilabel_margin_loss_forward(
      rows.matrix(self), rows.matrix(target), at::Reduction::None);
  return {reduce_rows(Batched::unfolded(losses).value, reduction, self.dim() == 2),
          Batched::first(is_target.view_symint(concat({batch_size()}, target.sizes())))};
}

Tensor soft_margin(const Tensor& self, const Tensor& target, int64_t reduction) {
  RULE_EXPECT(
      at::is_expandable_to(target.sym_sizes(), self.sym_sizes()) && self.is_floating_point(),
      "expected floating scores, and a target that broadcasts to them");
  const Tensor losses = cast(-self * target, self.scalar_type()).exp().log1p();
  if (reduction == at::Reduction::None) return losses;
  return reduction == at::Reduction::Mean ? losses.mean() : losses.sum();
}

}  // namespace

RULES(rules) {
  rules.add<multi_margin>("multi_margin_loss");
  rules.add<multilabel_margin>("multilabel_margin_loss_forward");
  rules.decompose<soft_margin>("soft_margin_loss");
  rules.composite(
      {"multilabel_margin_loss", "margin_ranking_loss", "triplet_margin_loss", "kl_div"});
}

}  // namespace batchrules
