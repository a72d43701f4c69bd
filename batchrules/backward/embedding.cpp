// The gradients of embeddings and of embedding bags. Each sample's table is written once.
#include "batchrules/backward/given_indices.h"
#include "batchrules/core/fused.h"
#include "batchrules/core/indices.h"
#include "batchrules/core/rules.h"
#include "batchrules/kernels/table_gradient.h"

namespace batchrules {
namespace {

constexpr int64_t kSum = 0, kMean = 1, kMax = 2;

Tensors by_kernel(const Tensor& grad, const Tensor& indices, const Tensor& sources,
                  const Tensor& scales, int64_t rows, int64_t padding) {
  if (!grad.is_floating_point()) return {};
  const int64_t lanes = count_lanes({grad, indices, sources, scales}).expect_int();
  return {kernels::table_gradient(grad, indices, sources, scales, lanes, rows, padding)};
}

// The arguments are those of kernels::table_gradient. The differentiable form keeps to operators
// whose derivatives accept a skipped entry.
template <bool differentiable>
Tensors by_operators(const Tensor& grad, const Tensor& indices, const Tensor& sources,
                     const Tensor& scales, const SymInt& rows, const SymInt& padding) {
  const SymInt lanes = count_lanes({grad, indices, sources, scales});
  const SymInt entries = indices.sym_size(1), width = grad.sym_size(2);
  if (rows == 0 || grad.sym_size(1) == 0) {
    return {grad.sum(1, true).expand_symint({lanes, rows, width}).clone()};
  }
  Tensor counts = in_range(indices, rows).logical_and(indices != Scalar(padding));
  Tensor addends = expand_lanes(grad, lanes);
  if (sources.defined()) {
    counts = counts.logical_and(in_range(sources, grad.sym_size(1)));
    const Tensor from = (sources.to(at::kLong) * counts).unsqueeze(2);
    addends = addends.gather(1, from.expand_symint({lanes, entries, width}));
  }
  if (scales.defined()) addends = addends * cast(scales, grad.scalar_type()).unsqueeze(2);
  if constexpr (differentiable) {
    const Tensor to = (indices.to(at::kLong) * counts).unsqueeze(2);
    const Tensor zeros = at::zeros({}, grad.options()).expand_symint({lanes, rows, width});
    return {zeros.scatter_add(1, to.expand_symint({lanes, entries, width}),
                              at::where(counts.unsqueeze(2), addends, 0))};
  }
  // -1 is the padding index of the folded table.
  const Tensor to = at::where(counts, indices + lane_starts(lanes, rows, indices), -1);
  return {at::embedding_dense_backward_symint(addends, to, lanes * rows, -1, false)
              .unflatten_symint(0, {lanes, rows})};
}

const Fused table_gradient({
    .name = "table_gradient",
    .arguments =
        "Tensor grad, Tensor indices, Tensor? sources, Tensor? scales, SymInt rows, SymInt padding",
    .outputs = 1,
    .kernel = Fused::typed<by_kernel>,
    .portable = Fused::typed<by_operators<false>>,
    .primitive = Fused::typed<by_operators<true>>,
});

// indices [n] -> [n]: how often each occurs.
Tensor frequencies(const Tensor& indices) {
  const Batched given = Batched::unwrap(indices);
  const Tensor each = given.batch_first().contiguous(), sorted = std::get<0>(each.sort());
  return given.like(at::searchsorted(sorted, each, false, true) - at::searchsorted(sorted, each))
      .wrap();
}

Tensor over_frequencies(const Tensor& scales, const Tensor& indices, ScalarType dtype) {
  const Tensor counts = frequencies(indices).to(at::promote_types(dtype, at::kFloat));
  return scales.defined() ? scales / counts : counts.reciprocal();
}

// grad [*S, D], indices [*S] -> [rows, D].
Tensor embedding_backward(const Tensor& grad, const Tensor& indices, const SymInt& rows,
                          const SymInt& padding, bool scale_by_frequency) {
  RULE_EXPECT(is_index(indices.scalar_type()), "the indices must be int32 or int64");
  RULE_EXPECT(grad.dim() > 0 && rows >= 0 &&
                  product(grad.sym_sizes().slice(0, grad.dim() - 1)) == indices.sym_numel(),
              "the gradient must have one row for each index");
  const Tensor ids = indices.flatten();
  const Tensor scales =
      scale_by_frequency ? over_frequencies({}, ids, grad.scalar_type()) : Tensor();
  const Tensor addends = grad.reshape_symint({ids.sym_size(0), grad.sym_size(-1)});
  return table_gradient(addends, ids, Tensor(), scales, rows, padding)[0];
}

// vmap has no sparse tensors, so a table that asks for a sparse gradient gets a dense one.
std::optional<Tensor> never_sparse(const Tensor& grad, const Tensor& indices, const SymInt& rows,
                                   const SymInt& padding, bool scale_by_frequency, bool sparse) {
  if (!sparse || scale_by_frequency || (batch_levels(grad) | batch_levels(indices)) == 0) {
    return std::nullopt;
  }
  return at::embedding_dense_backward_symint(grad, indices, rows, padding, false);
}

// grad [bags, D] -> [rows, D].
Tensor bag_dense_backward(const Tensor& grad, const Tensor& indices, const Tensor& bag_of,
                          const Tensor& bag_sizes, const Tensor& maxima, const SymInt& rows,
                          bool scale_by_frequency, int64_t mode, Tensor scales, int64_t padding) {
  RULE_CHECK(grad.dim() == 2 && indices.dim() == 1 && rows >= 0,
             "the gradient must have two dimensions, and the indices one");
  RULE_CHECK(grad.is_floating_point(), "the gradient must be floating-point");
  RULE_CHECK(mode == kSum || mode == kMean || mode == kMax, "the mode is unknown");
  const SymInt bags = grad.sym_size(0);
  RULE_CHECK(mode == kSum || (bag_sizes.dim() == 1 && bag_sizes.sym_size(0) >= bags),
             "each bag must have one size");
  const auto sizes = [&] { return bag_sizes.narrow_symint(0, 0, bags).unsqueeze(1); };
  if (mode == kMax) {
    RULE_CHECK(
        maxima.dim() == 2 && maxima.sym_size(0) >= bags && maxima.sym_size(1) == grad.sym_size(1),
        "each element of the gradient must have the index of its maximum");
    const Tensor filled = sizes() > 0;
    const Tensor to = Batched::unwrap(maxima.to(at::kLong) * filled).expanded();
    const Tensor addends = Batched::unwrap(at::where(filled, grad, 0)).expanded();
    const Tensor zeros =
        at::zeros({}, grad.options()).expand_symint({batch_size(), rows, grad.sym_size(1)});
    return Batched::first(zeros.scatter_add(1, to, addends)).wrap();
  }
  RULE_CHECK(is_index(indices.scalar_type()) && is_index(bag_of.scalar_type()),
             "the indices and their bags must be int32 or int64");
  RULE_CHECK(bag_of.sym_sizes() == indices.sym_sizes() &&
                 (!scales.defined() || scales.sym_sizes() == indices.sym_sizes()),
             "each index must have one bag and one weight");
  if (!indices_are_trusted()) require_indices(indices, 0, rows);
  if (scale_by_frequency) scales = over_frequencies(scales, indices, grad.scalar_type());
  const Tensor addends = mode == kMean ? grad / sizes().clamp_min(1) : grad;
  return table_gradient(addends, indices, bag_of, scales, rows, SymInt(padding))[0];
}

// The forward kernel may have left out each index's bag.
Tensor find_bags(const Tensor& indices, const Tensor& offsets, const Tensor& bag_of) {
  RULE_CHECK(
      is_index(indices.scalar_type()) && offsets.dim() == 1 && is_index(offsets.scalar_type()),
      "the indices and the offsets must be int32 or int64, and the offsets of one dimension");
  if (bag_of.sym_numel() != 0) return bag_of;
  if (!indices_are_trusted()) require_indices(offsets, 0, indices.sym_numel() + 1);
  const Batched starts = Batched::unwrap(offsets);
  Tensor places = at::arange(indices.sym_numel(), offsets.options());
  if (starts.batched()) places = Batched::shared(places).expanded().contiguous();
  return starts.like(at::searchsorted(starts.batch_first().contiguous(), places, false, true) - 1)
      .wrap();
}

Tensor bag_backward(const Tensor& grad, const Tensor& indices, const Tensor& offsets,
                    const Tensor& bag_of, const Tensor& bag_sizes, const Tensor& maxima,
                    const SymInt& rows, bool scale_by_frequency, int64_t mode, bool /*sparse*/,
                    const Tensor& scales, int64_t padding) {
  return bag_dense_backward(grad, indices, find_bags(indices, offsets, bag_of), bag_sizes, maxima,
                            rows, scale_by_frequency, mode, scales, padding);
}

// -> [n]: the product of each index's row with its bag's gradient.
Tensor bag_scales_backward(const Tensor& grad, const Tensor& weight, const Tensor& indices,
                           const Tensor& offsets, const Tensor& bag_of, int64_t mode,
                           int64_t padding) {
  RULE_EXPECT(mode == kSum && indices.dim() == 1,
              "per_sample_weights need the mode \"sum\", and indices of one dimension");
  RULE_CHECK(grad.dim() == 2 && weight.dim() == 2 && grad.sym_size(1) == weight.sym_size(1),
             "the gradient and the table must be matrices of one width");
  RULE_EXPECT(grad.scalar_type() == weight.scalar_type(), "the dtypes must agree");
  if (grad.sym_size(0) == 0) return at::zeros_symint(indices.sym_sizes(), grad.options());
  const Tensor bags = find_bags(indices, offsets, bag_of);
  const Tensor counts = in_range(bags, grad.sym_size(0)).logical_and(indices != padding);
  const Tensor products = at::embedding(grad, bags * counts) * at::embedding(weight, indices);
  return at::where(counts, products.sum(-1), 0);
}

}  // namespace

RULES(rules) {
  rules.decompose<embedding_backward>("embedding_dense_backward");
  rules.rewrite<never_sparse>("embedding_backward");
  rules.decompose<bag_backward>("_embedding_bag_backward");
  rules.decompose<bag_dense_backward>("_embedding_bag_dense_backward");
  rules.decompose<bag_scales_backward>("_embedding_bag_per_sample_weights_backward");
}

}  // namespace batchrules
