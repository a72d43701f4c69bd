// Operators that rescale each slice of a tensor by its norm.
#include <ATen/OpMathType.h>

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// g * v / |v| and the norms, which have the shape of g. `dim` is the first or the last.
std::tuple<Tensor, Tensor> weight_norm(const Tensor& v, const Tensor& g, int64_t dim) {
  RULE_EXPECT(v.dim() > 0 && (dim == 0 || dim == v.dim() - 1), "dim must be the first or the last");
  RULE_EXPECT(g.scalar_type() == v.scalar_type(), "v and g must have the same dtype");
  RULE_CHECK(g.sym_numel() == v.sym_size(dim), "g must have one element for each slice of v");
  const ScalarType wide = at::toOpMathType(v.scalar_type());
  const Tensor values = cast(v, wide), norms = at::norm_except_dim(values, 2, dim);
  const Tensor scale = cast(g, wide).reshape_as(norms) / norms;
  return {cast(values * scale, v.scalar_type()), norms.reshape_as(g).contiguous()};
}

// Slices along `dim` are independent, so B joins them.
Batched renorm(const Batched& self, const Scalar& p, int64_t dim, const Scalar& max_norm) {
  RULE_EXPECT(self.dim() > 1, "expected at least 2 dimensions");
  dim = c10::maybe_wrap_dim(dim, self.dim());
  return Batched::unfolded(at::renorm(self.folded(dim), p, dim, max_norm), dim).contiguous();
}

}  // namespace

RULES(rules) {
  rules.composite({"_weight_norm", "norm_except_dim"});
  rules.decompose<weight_norm>("_weight_norm_interface");
  rules.add<renorm>("renorm");
}

}  // namespace batchrules
