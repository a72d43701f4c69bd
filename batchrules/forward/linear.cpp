#include "batchrules/forward/linear.h"

#include <ATen/ExpandUtils.h>

#include "batchrules/backward/linear.h"
#include "batchrules/core/rules.h"
#include "batchrules/kernels/product.h"

namespace batchrules {
namespace {

template <Product multiply>
Tensors apply(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Tensor y = multiply(as_rows(x), weight.transpose(1, 2), bias);
  Shape sizes = x.sym_sizes().vec();
  sizes.front() = y.sym_size(0);
  sizes.back() = y.sym_size(2);
  return {y.view_symint(sizes)};
}

// Each of x and the weight is read only for the other's gradient.
Mask keeps(Mask needs) { return Mask{has(needs, 1)} | Mask{has(needs, 0)} << 1; }

const Fused fused({.name = "linear",
                   .arguments = "Tensor x, Tensor weight, Tensor? bias",
                   .outputs = 1,
                   .kernel = Fused::typed<apply<fastest_product>>,
                   .portable = Fused::typed<apply<portable_product>>,
                   .derivative = linear_derivative,
                   .keeps_inputs = keeps});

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
  const auto multiply = [](const Tensor& left, const Tensor& right) {
    return fused.call({left, right.transpose(1, 2), IValue()}, /*in_lanes=*/true)[0];
  };
  if ((a.batched() && b.batched()) || a.size(0) == 1) {
    const auto lanes = [](const Batched& each) {
      return each.batched() ? each.folded() : each.value;
    };
    return Batched::unfolded(multiply(lanes(a), lanes(b)));
  }
  const int64_t dim = a.batched() ? 1 : 2;
  const Tensor c = a.batched() ? multiply(a.folded(1), b.value) : multiply(a.value, b.folded(2));
  return Batched::unfolded(c, dim).contiguous();
}

}  // namespace

Tensor portable_product(const Tensor& a, const Tensor& b, const Tensor& bias) {
  const SymInt lanes = count_lanes({a, b, bias});
  if (count_lanes({b, bias}) == 1) {
    const Tensor rows = a.flatten(0, 1), matrix = one_lane(b);
    const Tensor c =
        bias.defined() ? at::addmm(one_lane(bias), rows, matrix) : at::mm(rows, matrix);
    return c.unflatten_symint(0, a.sym_sizes().slice(0, 2));
  }
  if (a.sym_size(2) == 1 && !bias.defined())
    return (a * b).contiguous();  // BLAS is slow at depth 1.
  const Tensor left = expand_lanes(a, lanes), right = expand_lanes(b, lanes);
  return bias.defined() ? at::baddbmm(bias.unsqueeze(1), left, right) : at::bmm(left, right);
}

Tensor fastest_product(const Tensor& a, const Tensor& b, const Tensor& bias) {
  return kernels::has_fast_product(a) && kernels::product_pays(a, b) ? kernels::product(a, b, bias)
                                                                     : portable_product(a, b, bias);
}

Tensor as_rows(const Tensor& lanes) {
  if (lanes.dim() == 3) return lanes;
  return lanes.dim() == 2 ? lanes.unsqueeze(1) : lanes.flatten(1, -2);
}

std::optional<Tensor> regular_linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const auto suits = [&](const Tensor& other) {
    return other.scalar_type() == x.scalar_type() && other.device() == x.device();
  };
  const bool regular =
      x.is_floating_point() && x.itemsize() > 1 && x.dim() >= 1 && weight.dim() == 2 &&
      suits(weight) && x.sym_size(-1) == weight.sym_size(1) &&
      (!bias.defined() || (suits(bias) && bias.sym_sizes() == weight.sym_sizes().slice(0, 1)));
  if (!regular) return std::nullopt;
  return fused(x, weight, bias)[0];
}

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
