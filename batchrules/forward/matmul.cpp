// Matrix products, which all end in the linear layer.
#include <ATen/ExpandUtils.h>

#include "batchrules/core/rules.h"
#include "batchrules/layers/linear.h"

namespace batchrules {
namespace {

void expect_product(const Tensor& a, const Tensor& b, int64_t rank) {
  RULE_EXPECT(a.dim() == rank && b.dim() == rank && a.sym_size(-1) == b.sym_size(-2) &&
                  (rank == 2 || a.sym_size(0) == b.sym_size(0)),
              "the matrices cannot be multiplied");
  if (a.scalar_type() != b.scalar_type()) Call::current().probe();
}

std::optional<Tensor> mm(const Tensor& a, const Tensor& b) {
  expect_product(a, b, 2);
  return regular_linear(a, b.t(), {});
}

// beta * addend + alpha * a b, where beta = 0 ignores the addend, even a NaN in it.
Tensor with_addend(const Tensor& addend, const Tensor& product, Scalar beta, Scalar alpha) {
  const auto sizes = product.sym_sizes();
  RULE_EXPECT(addend.scalar_type() == product.scalar_type() &&
                  at::is_expandable_to(addend.sym_sizes(), sizes),
              "the addend does not suit the product");
  if (at::isIntegralType(product.scalar_type(), /*includeBool=*/true)) {
    Call::current().probe();  // Some operators refuse fractions, and the others truncate them.
    for (Scalar* factor : {&beta, &alpha}) {
      if (factor->isFloatingPoint()) *factor = factor->toLong();
    }
  }
  const Tensor scaled = alpha.equal(1) ? product : cast(product * alpha, product.scalar_type());
  return beta.equal(0) ? scaled : at::add(scaled, addend, beta);
}

Tensor addmm(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
             const Scalar& alpha) {
  expect_product(a, b, 2);
  if (beta.equal(1) && alpha.equal(1)) {
    if (const auto y = regular_linear(a, b.t(), addend)) return *y;
  }
  return with_addend(addend, at::mm(a, b), beta, alpha);
}

Tensor baddbmm(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
               const Scalar& alpha) {
  return with_addend(addend, at::bmm(a, b), beta, alpha);
}

Tensor addmv(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
             const Scalar& alpha) {
  return with_addend(addend, at::mv(a, b), beta, alpha);
}

Tensor addbmm(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
              const Scalar& alpha) {
  expect_product(a, b, 3);
  return with_addend(addend, at::mm(a.transpose(0, 1).flatten(1), b.flatten(0, 1)), beta, alpha);
}

// Unlike the others it promotes, and an addend without dimensions counts as fully as any.
Tensor addr(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
            const Scalar& alpha) {
  RULE_EXPECT(a.dim() == 1 && b.dim() == 1, "expected two vectors");
  const ScalarType dtype =
      at::promote_types(addend.scalar_type(), at::promote_types(a.scalar_type(), b.scalar_type()));
  return with_addend(cast(addend, dtype), at::outer(cast(a, dtype), cast(b, dtype)), beta, alpha);
}

// [G, M, K] x [G, K, N]. Beside a shared operand, B joins the other's rows or columns.
std::optional<Batched> bmm(const Batched& a, const Batched& b) {
  expect_product(a.wrap(), b.wrap(), 3);
  if (!a.value.is_floating_point() || a.dtype() != b.dtype()) return std::nullopt;
  if ((a.batched() && b.batched()) || a.size(0) == 1) {
    const auto lanes = [](const Batched& each) {
      return each.batched() ? each.folded() : each.value;
    };
    return Batched::unfolded(lane_products(lanes(a), lanes(b)));
  }
  const int64_t dim = a.batched() ? 1 : 2;
  const Tensor c =
      a.batched() ? lane_products(a.folded(1), b.value) : lane_products(a.value, b.folded(2));
  return Batched::unfolded(c, dim).contiguous();
}

}  // namespace

RULES(rules) {
  rules.decompose<mm>("mm");
  rules.decompose<addmm>("addmm");
  rules.decompose<baddbmm>("baddbmm");
  rules.decompose<addmv>("addmv");
  rules.decompose<addbmm>("addbmm");
  rules.decompose<addr>("addr");
  rules.add<bmm>("bmm");
}

}  // namespace batchrules
