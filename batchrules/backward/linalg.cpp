#include "batchrules/core/leading.h"

namespace batchrules {
namespace {

// Points [*, P, D] and [*, R, D], with distances [*, P, R] -> [B, *, P, D]
Batched cdist_backward(const Tensor& grad, const Tensor& a, const Tensor& b, double p,
                       const Tensor& distances) {
  const Stacks stacks({a, b});
  const auto all = [&](const Tensor& each) { return stacks.spread(each, 2).contiguous(); };
  return Batched::first(at::_cdist_backward(all(grad), all(a), all(b), p, all(distances)));
}

// The distance of points i and j stands at both [i, j] and [j, i] of cdist, whose derivative in
// its first argument then covers both ends of the pair.
Tensor pdist_backward(const Tensor& grad, const Tensor& self, double p, const Tensor& distances) {
  RULE_EXPECT(self.dim() == 2, "expected a matrix");
  const int64_t count = self.size(0);
  const Tensor pairs = at::triu_indices(count, count, 1, self.options().dtype(at::kLong));
  const auto symmetric = [&](const Tensor& values) {
    const Tensor upper =
        at::zeros({count, count}, values.options()).index_put({pairs[0], pairs[1]}, values);
    return upper + upper.t();
  };
  return at::_cdist_backward(symmetric(grad), self, self, p, symmetric(distances));
}

}  // namespace

RULES(rules) {
  rules.decompose<pdist_backward>("_pdist_backward");
  rules.add<cdist_backward>("_cdist_backward");
}

}  // namespace batchrules
