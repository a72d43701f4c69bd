#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// [B, *S] -> [B, *S]. A sample without dimensions is a row of one element.
template <auto normalise>
Batched along_dim(const Batched& self, int64_t dim, bool half_to_float) {
  const Batched rows = self.at_least_1d();
  const Tensor result = normalise(rows.batch_first(), rows.physical(dim), half_to_float);
  return Batched::first(self.dim() == 0 ? result.squeeze(-1) : result);
}

}  // namespace

RULES(rules) {
  rules.add<along_dim<at::_softmax>>("_softmax");
  rules.add<along_dim<at::_log_softmax>>("_log_softmax");
}

}  // namespace batchrules
