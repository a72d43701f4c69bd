#include "batchrules/core/leading.h"

namespace batchrules {

RULES(rules) {
  rules.handle(Kind::kRule, fold_into_first,
               {"_upsample_nearest_exact1d_backward", "_upsample_nearest_exact2d_backward",
                "_upsample_nearest_exact3d_backward", "_upsample_lanczos2d_aa_backward",
                "affine_grid_generator_backward"});
}

}  // namespace batchrules
