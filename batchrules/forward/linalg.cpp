// Factorisations, solvers and distances.
#include <cfloat>

#include "batchrules/core/empty_batch.h"
#include "batchrules/core/leading.h"

namespace batchrules {
namespace {

// (factors [*, n, n], pivots [*, n], right-hand sides [*, n, k] that broadcast with them, ...)
void solve_with_pivots(Call& call) {
  const Tensor factors = call[0].toTensor(), pivots = call[1].toTensor();
  RULE_EXPECT(factors.dim() >= 2 && call[2].toTensor().dim() >= 2 &&
                  pivots.sym_sizes() == factors.sym_sizes().slice(0, factors.dim() - 1),
              "expected matrices, and a vector of pivots for each factorisation");
  // One kernel does not broadcast the pivots, and would read past them.
  const Stacks stacks({factors, call[2].toTensor()});
  for (size_t i = 0; i < 3; ++i) call[i] = stacks.spread(call[i].toTensor(), i == 1 ? 1 : 2);
  // Another steps from matrix to matrix by the stride of the dimension before, even of size 1.
  call[0] = call[0].toTensor().mT().clone(at::MemoryFormat::Contiguous).mT();
  call[1] = call[1].toTensor().clone(at::MemoryFormat::Contiguous);
  if (on_stand_in()) call[1] = at::ones_like(call[1].toTensor());  // Pivots count from 1.
  dispatch_batch_first(call, {});
}

// Whether `sides` is a vector for each matrix. Batch dimensions would change the answer.
bool are_vectors(const Tensor& matrices, const Tensor& sides) {
  return sides.dim() == 1 || sides.sym_sizes() == matrices.sym_sizes().slice(0, matrices.dim() - 1);
}

// -> the solution, and the factors, pivots and status of each matrix, which is factorised once.
std::tuple<Batched, Batched, Batched, Batched> solve(const Tensor& a, const Tensor& b, bool left,
                                                     bool check_errors) {
  RULE_EXPECT(a.dim() >= 2 && b.dim() >= 1, "expected matrices, and vectors or matrices");
  const bool vectors = are_vectors(a, b);
  RULE_EXPECT(left || !vectors, "left=False needs matrices on both sides");
  const Batched matrices = Batched::unwrap(a), given = Batched::unwrap(b);
  const Batched sides = vectors ? given.like(given.batch_first().unsqueeze(-1)) : given;
  // Arguments of one rank are always read as matrices.
  const int64_t rank = std::max(matrices.dim(), sides.dim());
  const auto lifted = [&](const Batched& each) {
    return Batched::first(each.lanes()).aligned(rank);
  };
  const auto [x, factors, pivots, info] =
      at::_linalg_solve_ex(lifted(matrices), lifted(sides), left, check_errors);
  const auto lowered = [&](const Tensor& each, int64_t dropped) {
    const auto sizes = a.sym_sizes().slice(0, a.dim() - dropped);
    return matrices.like(
        each.reshape_symint(matrices.batched() ? concat({batch_size()}, sizes) : sizes.vec()));
  };
  return {Batched::first(vectors ? x.squeeze(-1) : x), lowered(factors, 0), lowered(pivots, 1),
          lowered(info, 2)};
}

// (a, b, ...). PyTorch's rule is right once both are stacks of matrices of one rank.
void least_squares(Call& call) {
  const Tensor a = call[0].toTensor(), b = call[1].toTensor();
  RULE_EXPECT(a.dim() >= 2 && b.dim() >= 1 && (b.dim() == a.dim() || b.dim() == a.dim() - 1),
              "expected matrices, and right-hand sides of that rank or one less");
  const bool vectors = are_vectors(a, b);
  if (b.dim() < a.dim()) call[1] = b.unsqueeze(vectors ? -1 : 0);
  call.stock();
  if (vectors) call[0] = call[0].toTensor().squeeze(-1);
}

// Without pivoting the permutation is empty.
std::tuple<Batched, Batched, Batched> lu(const Batched& self, bool pivot) {
  RULE_EXPECT(self.dim() >= 2, "expected at least 2 dimensions");
  const auto [p, l, u] = at::linalg_lu(self.batch_first(), pivot);
  return {pivot ? Batched::first(p) : Batched::shared(p), Batched::first(l), Batched::first(u)};
}

// A part that is not asked for is empty.
std::tuple<Batched, Batched, Batched> lu_unpack(const Batched& factors, const Batched& pivots,
                                                bool data, bool permutation) {
  RULE_EXPECT(factors.dim() >= 2, "expected at least 2 dimensions");
  const Tensor rows = on_stand_in() ? at::ones_like(pivots.expanded()) : pivots.expanded();
  const auto [p, l, u] = at::lu_unpack(factors.expanded(), rows, data, permutation);
  const auto part = [](const Tensor& each, bool asked) {
    return asked ? Batched::first(each) : Batched::shared(each.new_empty({0}));
  };
  return {part(p, permutation), part(l, data), part(u, data)};
}

// How many singular values exceed both tolerances. A shared matrix is factorised once.
Tensor matrix_rank(const Tensor& self, const Tensor& atol, const Tensor& rtol, bool hermitian) {
  const Tensor of_zeros = Call::current().probe()[0].toTensor();
  if (self.sym_numel() == 0) return of_zeros;
  const Tensor values =
      hermitian ? at::linalg_eigvalsh(self.detach()).abs() : at::linalg_svdvals(self.detach());
  const auto wide = values.options().dtype(at::kDouble);
  const Tensor absolute = atol.defined() ? atol : at::zeros({}, wide);
  // The default is the rounding error, unless there is an absolute tolerance.
  const double epsilon = values.scalar_type() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  const Tensor relative = rtol.defined() ? rtol
                                         : cast(~absolute.gt(0), at::kDouble) * epsilon *
                                               self.sym_size(-1).max(self.sym_size(-2));
  const Tensor least = relative.unsqueeze(-1) * values.amax(-1, /*keepdim=*/true);
  return values.gt(at::maximum(absolute.unsqueeze(-1), least)).sum(-1);
}

Tensor matrix_rank_above(const Tensor& self, const Tensor& tolerance, bool hermitian) {
  return matrix_rank(self, tolerance, at::zeros({}, tolerance.options()), hermitian);
}

// (self, atol, rtol, ...). The result for empty matrices takes no dimension from a tolerance.
void pseudo_inverse(Call& call) {
  const Batched self = Batched::unwrap(call[0].toTensor());
  if (self.numel() == 0) call[0] = Batched::first(self.expanded()).wrap();
  call.stock();
}

// Points [*, P, D] and [*, R, D] -> [B, *, P, R]
Batched cdist(const Tensor& a, const Tensor& b, double p, std::optional<int64_t> mode) {
  const Stacks stacks({a, b});
  return Batched::first(at::_cdist_forward(stacks.spread(a, 2), stacks.spread(b, 2), p, mode));
}

// What cdist calls for many points.
Batched euclidean(const Tensor& a, const Tensor& b) {
  RULE_EXPECT(a.dim() >= 2 && b.dim() >= 2, "expected matrices, or stacks of them");
  const int64_t rank = std::max(a.dim(), b.dim());
  return Batched::first(
      at::_euclidean_dist(Batched::unwrap(a).aligned(rank), Batched::unwrap(b).aligned(rank)));
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRule, Stacked{2}, {"ormqr", "linalg_householder_product"});
  rules.add<solve>("_linalg_solve_ex");
  rules.handle(Kind::kDecomposition, least_squares, {"linalg_lstsq"});
  rules.decompose<matrix_rank>("linalg_matrix_rank.atol_rtol_tensor");
  rules.decompose<matrix_rank_above>("linalg_matrix_rank.tol_tensor");
  rules.handle(Kind::kRule, pseudo_inverse, {"linalg_pinv.atol_rtol_tensor"});
  rules.add<lu>("linalg_lu");
  rules.add<lu_unpack>("lu_unpack");
  rules.add<euclidean>("_euclidean_dist");
  rules.add<cdist>("_cdist_forward");
  rules.handle(Kind::kRule, solve_with_pivots, {"linalg_ldl_solve", "linalg_lu_solve"});
  rules.composite({"pdist", "lu_solve", "linalg_tensorsolve", "linalg_cond.p_str",
                   "linalg_matrix_rank", "linalg_pinv.rcond_tensor", "chain_matmul"});
}

}  // namespace batchrules
