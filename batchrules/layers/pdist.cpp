// The distances between all pairs of a sample's points. PyTorch's kernel takes one sample, and that
// of cdist does twice the work in scalar code.
#include "batchrules/core/fused.h"
#include "batchrules/core/rules.h"
#include "batchrules/kernels/distances.h"

namespace batchrules {
namespace {

// The two points of each pair, for x: [L, N, D].
Tensors pairs_of(const Tensor& x) {
  return at::triu_indices(x.size(1), x.size(1), 1, x.options().dtype(at::kLong)).unbind();
}

// [L, N, D] -> [L, N (N - 1) / 2]: the upper triangle of all distances, row by row.
Tensors portable(const Tensor& x, double p) {
  // With no pair, PyTorch takes dtypes that cdist refuses.
  if (x.size(1) < 2) return {x.flatten(1).slice(1, 0, 0).clone()};
  const int64_t without_matmul = 2;
  const Tensors pairs = pairs_of(x);
  return {at::_cdist_forward(x, x, p, without_matmul)
              .flatten(1)
              .index_select(1, pairs[0] * x.size(1) + pairs[1])};
}

// The distance of points i and j stands at both [i, j] and [j, i] of cdist, whose derivative in
// its first argument then covers both ends of the pair.
Tensors portable_backward(const Tensor& grad, const Tensor& x, const Tensor& distances, double p) {
  const SymInt lanes = count_lanes({grad, x, distances});
  const int64_t count = x.size(1);
  if (count < 2) return {at::zeros_like(x)};
  const Tensors pairs = pairs_of(x);
  const auto symmetric = [&](const Tensor& values) {
    const Tensor upper =
        at::zeros_symint({lanes, count * count}, values.options())
            .index_copy(1, pairs[0] * count + pairs[1], expand_lanes(values, lanes))
            .unflatten(1, {count, count});
    return (upper + upper.mT()).contiguous();
  };
  const Tensor points = expand_lanes(x, lanes).contiguous();
  return {at::_cdist_backward(symmetric(grad), points, points, p, symmetric(distances))};
}

const Fused backward({.name = "pdist_backward",
                      .arguments = "Tensor grad, Tensor x, Tensor distances, float p",
                      .outputs = 1,
                      .kernel = Fused::typed<kernels::distances_backward>,
                      .portable = Fused::typed<portable_backward>});

Tensors derivative(const Saved<Input>& saved) {
  return saved.call(backward, saved.grads.y, saved.inputs.x, saved.outputs.y,
                    saved.option<double>("p"));
}

const Fused forward({.name = "pdist",
                     .arguments = "Tensor x, float p",
                     .outputs = 1,
                     .kernel = Fused::typed<kernels::distances>,
                     .portable = Fused::typed<portable>,
                     .derivative = Fused::derived<derivative>,
                     .keeps_outputs = mask_of(Output<bool>{.y = true})});

Tensor pdist(const Tensor& x, double p) {
  RULE_EXPECT(x.dim() == 2, "expected a matrix");
  return forward(x, p)[0];
}

Tensor pdist_backward(const Tensor& grad, const Tensor& x, double p, const Tensor& distances) {
  RULE_EXPECT(x.dim() == 2, "expected a matrix");
  const SymInt pairs = x.sym_size(0) * (x.sym_size(0) - 1) / 2;
  for (const auto& each : {grad, distances}) {
    RULE_CHECK(
        each.dim() == 1 && each.sym_size(0) == pairs && each.scalar_type() == x.scalar_type(),
        "expected a distance and a gradient of the points' dtype for each of ", pairs, " pairs");
  }
  return backward(grad, x, distances, p)[0];
}

}  // namespace

RULES(rules) {
  rules.decompose<pdist>("_pdist_forward");
  rules.decompose<pdist_backward>("_pdist_backward");
}

}  // namespace batchrules
