// Matrix products with `out_dtype`, by which a GPU multiplies 16 bits into float32. The CPU has no
// such kernel, so each rule ends in one call of the same family.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// A shared operand is not copied: B joins the rows or the columns of the other.
template <int64_t rank>
Batched multiply(const Batched& a, const Batched& b, ScalarType dtype) {
  RULE_CHECK(a.dim() == rank && b.dim() == rank && a.size(-1) == b.size(-2) &&
                 (rank == 2 || a.size(0) == b.size(0)),
             "shapes ", c10::SymIntArrayRef(a.sizes()), " and ", c10::SymIntArrayRef(b.sizes()),
             " cannot be multiplied");
  const auto times = [&](const Tensor& left, const Tensor& right) {
    return left.dim() == 2 ? at::mm(left, right, dtype) : at::bmm(left, right, dtype);
  };
  if (a.batched() && b.batched()) {
    return rank == 2 ? Batched::first(times(a.expanded(), b.expanded()))
                     : Batched::unfolded(times(a.folded(), b.folded()));
  }
  if (a.batched())
    return Batched::unfolded(times(a.folded(rank - 2), b.value), rank - 2).contiguous();
  if (b.batched())
    return Batched::unfolded(times(a.value, b.folded(rank - 1)), rank - 1).contiguous();
  return Batched::shared(times(a.value, b.value));
}

// As in the kernel, the result is rounded once, and beta = 0 ignores the addend, even a NaN in it.
template <int64_t rank>
Batched multiply_add(const Batched& addend, const Batched& a, const Batched& b, ScalarType dtype,
                     const Scalar& beta, const Scalar& alpha) {
  const ScalarType wide = at::toOpMathType(a.dtype());
  RULE_CHECK(
      (dtype == a.dtype() || dtype == wide) &&
          (addend.dtype() == a.dtype() || addend.dtype() == dtype),
      "the dtypes of the result and the addend must be the matrices', or float32 for 16 bits");
  const Batched product = multiply<rank>(a, b, wide);
  RULE_CHECK(at::is_expandable_to(addend.sizes(), product.sizes()),
             "the addend does not suit the product");
  const Tensor scaled = alpha.equal(1) ? product.expanded() : product.expanded() * alpha;
  const Tensor sum = beta.equal(0) ? scaled : at::add(scaled, addend.aligned(rank), beta);
  return Batched::first(cast(sum, dtype)).contiguous();
}

}  // namespace

RULES(rules) {
  rules.add<multiply<2>>("mm.dtype");
  rules.add<multiply<3>>("bmm.dtype");
  rules.add<multiply_add<2>>("addmm.dtype");
  rules.add<multiply_add<3>>("baddbmm.dtype");
}

}  // namespace batchrules
