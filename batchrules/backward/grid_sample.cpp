#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// Each sample has gradients of its own, so the batch joins N in all three tensors.
void grid_sample_backward(Call& call) {
  const Tensor &grad = call[0].toTensor(), &input = call[1].toTensor(), &grid = call[2].toTensor();
  RULE_EXPECT(
      input.dim() >= 4 && grid.dim() == input.dim() && grid.sym_size(0) == input.sym_size(0),
      "the input and the grid must agree in rank and in their first dimension");
  const auto places = grid.sym_sizes().slice(1, grid.dim() - 2);
  RULE_CHECK(grad.sym_sizes().equals(concat(input.sym_sizes().slice(0, 2), places)),
             "the gradient must have the output's shape");
  for (auto& each : call.values().first(3)) each = Batched::unwrap(each.toTensor()).folded();
  call.dispatch();
  for (auto& each : call.values()) {
    each = Batched::unfolded(adapter::from_value<Tensor>(each)).wrap();
  }
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRule, grid_sample_backward,
               {"grid_sampler_2d_backward", "grid_sampler_3d_backward"});
}

}  // namespace batchrules
