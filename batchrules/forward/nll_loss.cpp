#include "batchrules/core/class_loss.h"
#include "batchrules/core/sample_values.h"

namespace batchrules {
namespace {

// -> [B, N, *S]: each target's loss, with the class weights if they are shared.
template <bool image>
Tensor losses_of(const Batched& self, const ClassLoss& loss) {
  const auto none = at::Reduction::None;
  const Tensor weight = loss.shared_weight();
  const bool by_rows = self.batched() || may_get_gradient(self.value);
  // CUDA's kernel for images checks its targets only if it also reduces their losses.
  if (!self.value.is_cpu() && (image || !by_rows)) {
    require_indices(at::where(loss.targets == Scalar(loss.ignore_index), 0, loss.targets), 0,
                    loss.classes);
  }
  if (by_rows) {
    Tensor scores = self.dim() == 1 ? self.expanded() : self.folded();
    // The kernel's derivatives take no other layout. Flattening gives it to their seeds too.
    if (image) scores = scores.contiguous().flatten().view_as(scores);
    const auto kernel = image ? at::nll_loss2d_forward_symint : at::nll_loss_forward_symint;
    const auto folded = kernel(scores, loss.targets.flatten(0, 1), weight, none, loss.ignore_index);
    return std::get<0>(folded).view_as(loss.targets);
  }
  // Shared scores are not copied: B becomes the height of an image, [N, C, B, H * W].
  const auto sizes = loss.targets.sym_sizes();
  const SymInt batch = sizes[0], rows = sizes[1], width = product(sizes.slice(2));
  const Tensor scores = self.value.reshape_symint({rows, loss.classes, 1, width})
                            .expand_symint({rows, loss.classes, batch, width});
  const Tensor targets = loss.targets.reshape_symint({batch, rows, width}).transpose(0, 1);
  const auto found =
      at::nll_loss2d_forward_symint(scores, targets, weight, none, loss.ignore_index);
  return std::get<0>(found).transpose(0, 1).contiguous().view_symint(sizes);
}

// -> the loss, and the total weight of the targets.
template <bool image>
std::tuple<Batched, Batched> nll_loss(const Batched& self, const Batched& target,
                                      const Batched& weight, int64_t reduction,
                                      const SymInt& ignore_index) {
  const ClassLoss loss(self, target, weight, reduction, ignore_index, image);
  Tensor losses = losses_of<image>(self, loss);
  // A single row has one loss, and that counts as reduced.
  const bool reduces = reduction != at::Reduction::None || self.dim() == 1;
  const Tensor weights = reduces || weight.batched() ? loss.target_weights(self.dtype()) : Tensor();
  if (weight.batched()) losses = losses * weights;
  if (!reduces) return {Batched::first(losses), Batched::shared(at::zeros({}, losses.options()))};

  const auto sum_of = [](const Tensor& terms) {
    const bool one = product(terms.sym_sizes().slice(1)) == 1;
    return one ? terms.flatten() : terms.sum(dim_range(1, terms.dim()));
  };
  const Tensor sum = sum_of(losses), total_weight = sum_of(weights);
  return {Batched::first(reduction == at::Reduction::Mean ? sum / total_weight : sum),
          Batched::first(total_weight)};
}

}  // namespace

RULES(rules) {
  rules.add<nll_loss<false>>("nll_loss_forward");
  rules.add<nll_loss<true>>("nll_loss2d_forward");
}

}  // namespace batchrules
