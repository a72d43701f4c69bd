// Cross entropies, where PyTorch splits them before a rule could see them.
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// PyTorch smooths labels with an in-place fill and a masked_select, and batched targets allow
// neither. Every other form is log_softmax and nll_loss, or plain arithmetic.
// self [C] or [N, C, *S]. The loss is a blend of the target's, and the mean over all classes.
std::optional<Tensor> cross_entropy(const Tensor& self, const Tensor& target, const Tensor& weight,
                                    int64_t reduction, const SymInt& ignore_index,
                                    double smoothing) {
  if (!(smoothing > 0 && smoothing <= 1) || count_transforms(Transform::kVmap) == 0 ||
      target.dim() + 1 != self.dim()) {
    return std::nullopt;
  }
  const int64_t dim = self.dim() == 1 ? 0 : 1;
  const Tensor scores = self.log_softmax(dim, self.scalar_type());
  const Tensor sharp = at::nll_loss_nd_symint(scores, target, weight, reduction, ignore_index);

  Shape per_class(self.dim() - dim, 1);
  per_class[0] = self.sym_size(dim);
  const Tensor weighted = weight.defined() ? scores * weight.reshape_symint(per_class) : scores;
  const Tensor classes = cast(target, at::kLong), counted = classes != Scalar(ignore_index);
  Tensor spread = at::where(counted, weighted.sum(dim), 0);
  if (reduction != at::Reduction::None) spread = spread.sum();
  if (reduction == at::Reduction::Mean && weight.defined()) {
    const Tensor found = weight.flatten().index_select(0, (classes * counted).flatten());
    spread = spread / at::where(counted.flatten(), found, 0).sum();
  } else if (reduction == at::Reduction::Mean) {
    spread = spread / counted.sum();
  }
  return sharp * (1 - smoothing) - spread * Scalar(c10::SymFloat(smoothing) / per_class[0]);
}

// (self, target, weight, pos_weight, reduction). Without a transform the loss is built in place, in
// the target's shape and dtype. Under any transform PyTorch lets the other arguments widen it.
void with_logits(Call& call) {
  if (count_transforms(Transform::kVmap) != current_level()) return call.stock();
  const Tensor target = call[1].toTensor();
  const auto widens = [&](const Tensor& each) {
    return !at::is_expandable_to(each.sym_sizes(), target.sym_sizes());
  };
  RULE_EXPECT(!any_tensor(call.values(), widens), "an argument does not broadcast to the target");
  RULE_EXPECT(target.is_floating_point(), "the target must be floating");
  call.stock();
  call[0] = cast(call[0].toTensor(), target.scalar_type());
}

}  // namespace

RULES(rules) {
  rules.rewrite<cross_entropy>("cross_entropy_loss");
  rules.handle(Kind::kRewrite, with_logits, {"binary_cross_entropy_with_logits"});
}

}  // namespace batchrules
