#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// With u = v / |v|: grad_g = <grad, u>, and grad_v = g / |v| * (grad - u * grad_g).
std::tuple<Tensor, Tensor> weight_norm_backward(const Tensor& grad, const Tensor& v,
                                                const Tensor& g, const Tensor& norms, int64_t dim) {
  RULE_EXPECT(v.dim() > 0 && (dim == 0 || dim == v.dim() - 1), "dim must be the first or the last");
  Shape slices(v.dim(), 1);
  slices[dim] = v.sym_size(dim);
  const Tensor lengths = norms.reshape_symint(slices), unit = v / lengths;
  const Tensor along = (grad * unit).sum_to_size_symint(slices);
  const Tensor grad_v = g.reshape_symint(slices) / lengths * (grad - unit * along);
  return {cast(grad_v, v.scalar_type()), cast(along.reshape_as(g), g.scalar_type())};
}

}  // namespace

RULES(rules) {
  rules.decompose<weight_norm_backward>("_weight_norm_interface_backward");
  rules.composite({"_weight_norm_differentiable_backward"});
}

}  // namespace batchrules
