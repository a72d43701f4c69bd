#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// input [N, C, *S], grid [N, *O, len(S)] -> [N, C, *O]. The batch joins C if only the input has it,
// O if only the grid has, and else N, so nothing shared is copied.
void grid_sample(Call& call) {
  const Batched input = Batched::unwrap(call[0].toTensor());
  const Batched grid = Batched::unwrap(call[1].toTensor());
  RULE_EXPECT(input.dim() >= 4 && grid.dim() == input.dim() && grid.size(0) == input.size(0),
              "the input and the grid must agree in rank and in their first dimension");
  const int64_t dim = !grid.batched() ? 1 : !input.batched() ? 2 : 0;
  if (input.batched()) call[0] = input.folded(dim);
  if (grid.batched()) call[1] = grid.folded(dim / 2);
  call.dispatch();
  call.finish({Batched::unfolded(call[0].toTensor(), dim).contiguous().wrap()});
}

}  // namespace

RULES(rules) { rules.handle(Kind::kRule, grid_sample, {"grid_sampler_2d", "grid_sampler_3d"}); }

}  // namespace batchrules
