#include "batchrules/core/rules.h"

namespace batchrules {

RULES(rules) {
  rules.composite({"fake_quantize_per_tensor_affine_cachemask_backward",
                   "fake_quantize_per_channel_affine_cachemask_backward"});
}

}  // namespace batchrules
