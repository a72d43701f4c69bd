// Matrix products, which all end in the linear layer.
#include <ATen/ExpandUtils.h>

#include "batchrules/core/result_layout.h"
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
  if (const auto zeros = known_zeros(a, b, {a.sym_size(0), b.sym_size(1)})) return zeros;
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

// In float16 a product may overflow although the result does not.
bool may_overflow(const Tensor& addend, const Tensor& a, const Tensor& b) {
  return addend.scalar_type() == at::kHalf && a.scalar_type() == at::kHalf &&
         b.scalar_type() == at::kHalf;
}

// [G, M, K] x [G, K, N] -> `sizes`, by PyTorch's kernel, which scales and adds before it rounds.
Tensor rounded_once(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
                    const Scalar& alpha, c10::SymIntArrayRef sizes) {
  RULE_EXPECT(at::is_expandable_to(addend.sym_sizes(), sizes),
              "the addend does not suit the product");
  const Tensor all =
      addend.expand_symint(sizes).reshape_symint({a.sym_size(0), a.sym_size(1), b.sym_size(2)});
  const auto folded = [](const Tensor& each) { return Batched::unwrap(each).folded(); };
  const c10::impl::ExcludeDispatchKeyGuard physical(c10::DispatchKey::FuncTorchBatched);
  const Tensor c = at::baddbmm(folded(all), folded(a), folded(b), beta, alpha);
  return Batched::first(c.view_symint(concat({batch_size()}, sizes))).wrap();
}

Tensor addmm(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
             const Scalar& alpha) {
  expect_product(a, b, 2);
  if (beta.equal(1) && alpha.equal(1)) {
    if (const auto y = regular_linear(a, b.t(), addend)) return *y;
  }
  if (may_overflow(addend, a, b))
    return rounded_once(addend, a.unsqueeze(0), b.unsqueeze(0), beta, alpha,
                        {a.sym_size(0), b.sym_size(1)});
  return with_addend(addend, at::mm(a, b), beta, alpha);
}

Tensor baddbmm(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
               const Scalar& alpha) {
  expect_product(a, b, 3);
  if (may_overflow(addend, a, b))
    return rounded_once(addend, a, b, beta, alpha, {a.sym_size(0), a.sym_size(1), b.sym_size(2)});
  return with_addend(addend, at::bmm(a, b), beta, alpha);
}

Tensor addmv(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
             const Scalar& alpha) {
  if (may_overflow(addend, a, b) && a.dim() == 2 && b.dim() == 1 && a.sym_size(1) == b.sym_size(0))
    return rounded_once(addend, a.unsqueeze(0), b.unsqueeze(0).unsqueeze(2), beta, alpha,
                        a.sym_size(0));
  return with_addend(addend, at::mv(a, b), beta, alpha);
}

Tensor addbmm(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
              const Scalar& alpha) {
  expect_product(a, b, 3);
  const Tensor rows = a.transpose(0, 1).flatten(1), columns = b.flatten(0, 1);
  if (may_overflow(addend, a, b)) return at::addmm(addend, rows, columns, beta, alpha);
  return with_addend(addend, at::mm(rows, columns), beta, alpha);
}

// Unlike the others it promotes, and an addend without dimensions counts as fully as any.
Tensor addr(const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
            const Scalar& alpha) {
  RULE_EXPECT(a.dim() == 1 && b.dim() == 1, "expected two vectors");
  const ScalarType dtype =
      at::promote_types(addend.scalar_type(), at::promote_types(a.scalar_type(), b.scalar_type()));
  const ScalarType wide = dtype == at::kHalf ? at::kFloat : dtype;
  const Tensor sum = cast(
      with_addend(cast(addend, wide), at::outer(cast(a, wide), cast(b, wide)), beta, alpha), dtype);
  return addend.sym_sizes() == sum.sym_sizes() ? laid_out_as(sum, addend) : sum;
}

// [G, M, K] x [G, K, N]. Beside a shared operand, B joins the other's rows or columns.
std::optional<Batched> bmm(const Batched& a, const Batched& b) {
  expect_product(a.wrap(), b.wrap(), 3);
  if (!a.value.is_floating_point() || a.dtype() != b.dtype()) return std::nullopt;
  if (const auto zeros =
          known_zeros(a.value, b.value, {batch_size(), a.size(0), a.size(1), b.size(2)}))
    return Batched::first(*zeros);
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
