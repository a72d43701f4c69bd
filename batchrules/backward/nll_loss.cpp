#include "batchrules/core/class_loss.h"
#include "batchrules/core/given_indices.h"

namespace batchrules {
namespace {

// Each target gets its share of the gradient, and PyTorch's kernel for the unreduced loss writes
// [B * N, C, *S] once. It reads only the scores' shape.
template <bool image>
Batched nll_loss_backward(const Batched& grad, const Batched& self, const Batched& target,
                          const Batched& weight, int64_t reduction, const SymInt& ignore_index,
                          const Batched& total_weight) {
  const ClassLoss loss(self, target, weight, reduction, ignore_index, image);
  const bool reduced = reduction != at::Reduction::None || self.dim() == 1;
  RULE_EXPECT(reduced ? grad.dim() <= 1 && grad.numel() == 1 : grad.sizes() == target.sizes(),
              "the gradient must have the loss's shape");
  RULE_EXPECT(total_weight.numel() == 1 && grad.dtype() == self.dtype() &&
                  (!reduced || total_weight.dtype() == self.dtype()),
              "the total weight must be one element, and all dtypes must agree");
  // That kernel does not look at its targets.
  if (!indices_are_trusted()) {
    require_indices(at::where(loss.targets == Scalar(ignore_index), 0, loss.targets), 0,
                    loss.classes);
  }

  const auto sizes = loss.targets.sym_sizes();
  const auto scalars = [&](const Batched& each) {  // [B or 1, 1, ...]
    Shape shape(sizes.size(), 1);
    if (each.batched()) shape[0] = sizes[0];
    return each.value.reshape_symint(shape);
  };
  Tensor shares = reduced ? scalars(grad) : grad.lanes();
  if (reduction == at::Reduction::Mean) shares = shares / scalars(total_weight);
  if (weight.batched()) shares = shares * loss.target_weights(self.dtype());

  // The CUDA kernel would copy strided scores, so they are the real ones, or else never written.
  const Shape folded = concat({sizes[0] * sizes[1], loss.classes}, sizes.slice(2));
  const Tensor unused = at::empty({}, self.value.options()), given = self.batch_first().detach();
  const Tensor scores = image || given.is_cpu() ? unused.expand_symint(folded)
                        : self.batched() && given.is_contiguous()
                            ? given.view_symint(folded)
                            : at::empty_symint(folded, given.options());
  const auto kernel = image ? at::nll_loss2d_backward_symint : at::nll_loss_backward_symint;
  const Tensor result =
      kernel(shares.expand_symint(sizes).flatten(0, 1), scores, loss.targets.flatten(0, 1),
             loss.shared_weight(), at::Reduction::None, ignore_index, unused);
  // The derivatives of the kernel for images take contiguous gradients only, which flatten gives.
  const Shape all = concat({sizes[0]}, self.sizes());
  return Batched::first(
      (image && result.requires_grad() ? result.flatten() : result).view_symint(all));
}

}  // namespace

RULES(rules) {
  rules.add<nll_loss_backward<false>>("nll_loss_backward");
  rules.add<nll_loss_backward<true>>("nll_loss2d_backward");
}

}  // namespace batchrules
