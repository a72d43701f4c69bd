// Upsampling, unpooling and sampling grids.
#include "batchrules/core/devices.h"
#include "batchrules/core/leading.h"

namespace batchrules {
namespace {

// self [N, C, *S] or [C, *S], with `samples` [at least N, C, len(S)] that place the windows.
void fold_windows(Call& call) {
  const Batched self = Batched::unwrap(call[0].toTensor());
  const Batched samples = Batched::unwrap(call[3].toTensor());
  const int64_t spatial = call.name().ends_with("2d") ? 2 : 3;
  const bool has_items = self.dim() == spatial + 2;
  RULE_EXPECT(has_items || self.dim() == spatial + 1, "the input has the wrong rank");
  const SymInt items = has_items ? self.size(0) : 1;
  RULE_EXPECT(samples.dim() == 3 && samples.size(0) >= items, "too few random samples");
  call[0] = has_items ? self.folded() : self.expanded();
  call[3] = samples.expanded().narrow_symint(1, 0, items).flatten(0, 1);
  call.dispatch();
  for (auto& result : call.values()) {
    result = (has_items ? Batched::unfolded(result.toTensor()) : Batched::first(result.toTensor()))
                 .wrap();
  }
}

// The images are a side of the CUDA kernel's grid.
void fractional_max_pool(Call& call) {
  const Tensor self = call[0].toTensor();
  const bool has_items = self.dim() == (call.name().ends_with("2d") ? 4 : 5);
  in_batches_of(how_many(has_items ? self.sym_size(0) : 1, kGridSide), call, fold_windows);
}

}  // namespace

RULES(rules) {
  rules.composite({"_upsample_nearest_exact1d.vec", "_upsample_nearest_exact2d.vec",
                   "_upsample_nearest_exact3d.vec", "_upsample_lanczos2d_aa.vec"});
  rules.handle(
      Kind::kRule, fold_into_first,
      {"_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d",
       "_upsample_lanczos2d_aa", "max_unpool2d", "max_unpool3d", "affine_grid_generator"});
  rules.handle(Kind::kRule, fractional_max_pool,
               {"fractional_max_pool2d", "fractional_max_pool3d"});
}

}  // namespace batchrules
