// Products with a constant sparse matrix. The transforms cannot wrap most sparse layouts, so the
// matrix passes them inside a tuple, as an option of the fused operator.
#include <ATen/ExpandUtils.h>
#include <ATen/SparseCsrTensorUtils.h>

#include "batchrules/core/autocast.h"
#include "batchrules/core/fused.h"
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

int64_t version_of(const Tensor& matrix) { return matrix.is_inference() ? 0 : matrix._version(); }

// [M, K] x [L, K, N] -> [L, M, N]. The lanes are more columns.
Tensors portable(const Tensor& x, const IValue& held, bool transposed) {
  const auto& parts = held.toTupleRef().elements();
  const Tensor& matrix = parts[0].toTensor();
  TORCH_CHECK(
      version_of(matrix) == parts[1].toInt(),
      "a sparse matrix needed for gradient computation has been modified by an inplace operation");
  const Tensor y =
      at::mm(transposed ? matrix.t() : matrix, x.transpose(0, 1).flatten(1).contiguous());
  return {y.unflatten_symint(1, {x.sym_size(0), x.sym_size(2)}).transpose(0, 1).contiguous()};
}

Tensors derivative(const Saved<Input>& saved) {
  return saved.call(saved.forward, saved.grads.y, saved.option<IValue>("matrix"),
                    !saved.option<bool>("transposed"));
}

Tensors tangent(const Saved<Input>& saved) {
  return saved.call(saved.forward, saved.tangents.x, saved.option<IValue>("matrix"),
                    saved.option<bool>("transposed"));
}

Input<bool> keeps(Input<bool>) { return {}; }

const Fused fused({.name = "sparse_product",
                   .arguments = "Tensor x, Any matrix, bool transposed",
                   .outputs = 1,
                   .portable = Fused::typed<portable>,
                   .derivative = Fused::derived<derivative>,
                   .tangent = Fused::derived<tangent>,
                   .keeps_inputs = Fused::kept<keeps>});

bool is_strided(const Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}

// matrix x, or with the matrix transposed, for x: [K] or [K, N].
std::optional<Tensor> applied(const Tensor& matrix, bool transposed, const Tensor& x) {
  const bool sparse = matrix.is_sparse() || at::sparse_csr::is_sparse_compressed(matrix);
  if (!sparse || !is_strided(x) || matrix.dim() != 2 || !is_constant(matrix) ||
      !x.is_floating_point() || x.scalar_type() != matrix.scalar_type() || x.dim() < 1 ||
      x.dim() > 2 || x.sym_size(0) != matrix.sym_size(!transposed)) {
    return std::nullopt;
  }
  const Tensor plain = innermost_value(matrix);
  const IValue held = c10::ivalue::Tuple::create(plain, version_of(plain));
  return x.dim() == 1 ? fused(x.unsqueeze(1), held, transposed)[0].squeeze(1)
                      : fused(x, held, transposed)[0];
}

// x matrix, or with the matrix transposed, for x: [*, K].
std::optional<Tensor> applied_to_rows(const Tensor& x, const Tensor& matrix, bool transposed) {
  if (!is_strided(x) || x.dim() < 2) return applied(matrix, !transposed, x);
  const auto y = applied(matrix, !transposed, x.flatten(0, -2).t());
  if (!y) return y;
  return y->t().contiguous().unflatten_symint(0, x.sym_sizes().slice(0, x.dim() - 1));
}

std::optional<Tensor> multiplied(const Tensor& a, const Tensor& b) {
  return is_strided(a) ? applied_to_rows(a, b, false) : applied(a, false, b);
}

template <int64_t rank>
std::optional<Tensor> product_of_rank(const Tensor& a, const Tensor& b) {
  return a.dim() == 2 && b.dim() == rank ? multiplied(a, b) : std::nullopt;
}

std::optional<Tensor> with_addend(const Tensor& addend, const std::optional<Tensor>& product,
                                  const Scalar& beta, const Scalar& alpha) {
  if (!product || !is_strided(addend) || addend.scalar_type() != product->scalar_type() ||
      !at::is_expandable_to(addend.sym_sizes(), product->sym_sizes())) {
    return std::nullopt;
  }
  const Tensor scaled = alpha.equal(1) ? *product : *product * alpha;
  return beta.equal(0) ? scaled : at::add(scaled, addend, beta);
}

template <int64_t rank>
std::optional<Tensor> added(const Tensor& addend, const Tensor& a, const Tensor& b,
                            const Scalar& beta, const Scalar& alpha) {
  return with_addend(addend, product_of_rank<rank>(a, b), beta, alpha);
}

std::optional<Tensor> linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (weight.dim() != 2) return std::nullopt;
  const auto y =
      is_strided(weight) ? applied(x, false, weight.t()) : applied_to_rows(x, weight, true);
  return bias.defined() ? with_addend(bias, y, 1, 1) : y;
}

// Autocast's casts would wrap the matrix, so they are left to PyTorch.
template <auto function>
void unless_cast(Call& call) {
  const bool casts = has_autocast_policy(call.op()) && any_tensor(call.values(), autocast_on);
  casts ? call.stock() : adapter::boxed<function>(call);
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kSparse, unless_cast<multiplied>, {"matmul", "linalg_matmul"});
  rules.handle(Kind::kSparse, unless_cast<product_of_rank<2>>, {"mm", "_sparse_mm"});
  rules.handle(Kind::kSparse, unless_cast<product_of_rank<1>>, {"mv"});
  rules.handle(Kind::kSparse, unless_cast<added<2>>, {"addmm", "_sparse_addmm"});
  rules.handle(Kind::kSparse, unless_cast<added<1>>, {"addmv"});
  rules.handle(Kind::kSparse, unless_cast<linear>, {"linear"});
}

}  // namespace batchrules
