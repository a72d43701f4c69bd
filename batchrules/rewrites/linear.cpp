// The linear layer, caught above autograd: one graph node and one backward call, where PyTorch has
// a transpose, two views, a product and a sum.
#include "batchrules/forward/linear.h"

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

std::optional<Tensor> linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (count_transforms(Transform::kVmap) == 0) return std::nullopt;
  if (const auto y = regular_linear(x, weight, bias)) return y;
  // To the product of a strided input PyTorch adds the bias in place, in any dtype that fits.
  if (bias.defined() && bias.scalar_type() != x.scalar_type() && x.dim() != 2 &&
      !x.is_contiguous()) {
    const Tensor product = at::linear(x, weight), sum = product + bias;
    RULE_EXPECT(sum.sym_sizes() == product.sym_sizes() &&
                    at::canCast(sum.scalar_type(), product.scalar_type()),
                "the bias does not suit the product");
    return cast(sum, product.scalar_type());
  }
  const ScalarType dtype = Call::current().probe()[0].toTensor().scalar_type();
  const Tensor product = at::matmul(x, weight.t());
  return bias.defined() ? cast(product + bias, dtype) : product;
}

}  // namespace

RULES(rules) { rules.rewrite<linear>("linear"); }

}  // namespace batchrules
