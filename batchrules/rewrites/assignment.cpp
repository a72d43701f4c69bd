// Assignments in forward mode, as in x[1:] = value. If x has no tangent yet, the formulas of these
// operators write the value's into zeros that all samples share. Their near twins do not.
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

bool in_batched_forward_mode() {
  return count_transforms(Transform::kJvp) > 0 && count_transforms(Transform::kVmap) > 0;
}

std::optional<Tensor> fill_(const Tensor& self, const Tensor& value) {
  if (!in_batched_forward_mode() || value.dim() > 0) return std::nullopt;
  return self.copy_(value.clone());  // It may be an element of self.
}

// (self, indices, values, accumulate, unsafe)
void index_put_impl_(Call& call) {
  if (!in_batched_forward_mode()) return call.stock();
  call.finish({call[0].toTensor().index_put_(call[1].toOptionalTensorList(), call[2].toTensor(),
                                             call[3].toBool())});
}

}  // namespace

RULES(rules) {
  rules.rewrite<fill_>("fill_.Tensor");
  rules.handle(Kind::kRewrite, index_put_impl_, {"_index_put_impl_"});
}

}  // namespace batchrules
