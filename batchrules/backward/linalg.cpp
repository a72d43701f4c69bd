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

}  // namespace

RULES(rules) { rules.add<cdist_backward>("_cdist_backward"); }

}  // namespace batchrules
