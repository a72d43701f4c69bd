#include "batchrules/layers/embedding.h"

#include "batchrules/core/indices.h"
#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"
#include "batchrules/kernels/table_gradient.h"

namespace batchrules {
namespace {

// The gradient of a lookup is divided by how often each index occurs in it, and that must be
// counted sample by sample. So a second lookup, of the looked-up rows [B * n, D], does the
// dividing: in it each index names the place of one of its equals in the same sample.
Tensor scale_gradient_by_sample(const Tensor& rows, const Tensor& indices, const SymInt& count) {
  const Tensor each =
      indices.reshape_symint({indices.sym_size(0), product(indices.sym_sizes().slice(1))})
          .to(at::kLong);
  const Tensor places = at::arange(each.sym_numel(), each.options()).view_as(each);
  const Tensor last = each.new_zeros_symint({each.sym_size(0), count})
                          .scatter_reduce(1, each, places, "amax")
                          .gather(1, each);
  return at::embedding(rows.flatten(0, -2), last, -1, /*scale_grad_by_freq=*/true).view_as(rows);
}

// tables [B, rows, D], indices [B or 1, *S] -> [B, *S, D].
Tensor from_stacked(const Tensor& tables, const Tensor& indices, const SymInt& padding,
                    bool scale_by_frequency) {
  const SymInt batch = tables.sym_size(0), count = tables.sym_size(1);
  const Tensor folded = fold_indices(indices, batch, count);
  const Tensor rows = at::embedding(tables.flatten(0, 1), folded, -1, scale_by_frequency);
  if (padding < 0 || padding >= count || !may_get_gradient(tables)) return rows;
  // A lookup has one padding row, so all B are read as one, of width B * D. Unlike detach(), that
  // keeps their tangent, as the loop does.
  const Tensor wide = tables.select_symint(1, padding).flatten().unsqueeze(0);
  Shape shape(rows.dim(), 1);
  shape.front() = batch;
  shape.back() = tables.sym_size(2);
  const Tensor fixed = at::embedding(wide, at::zeros({1}, folded.options()), 0).view_symint(shape);
  return at::where((indices == Scalar(padding)).unsqueeze(-1), fixed, rows);
}

Batched embedding(const Batched& weight, const Batched& indices, const SymInt& padding,
                  bool scale_by_frequency, bool sparse) {
  RULE_EXPECT(weight.dim() == 2 && is_index(indices.dtype()),
              "the table must be a matrix, and the indices int32 or int64");
  if (weight.batched()) {
    return Batched::first(
        from_stacked(weight.batch_first(), indices.lanes(), padding, scale_by_frequency));
  }
  const Tensor all = indices.batch_first();
  const Tensor rows = at::embedding_symint(weight.value, all, padding, false, sparse);
  if (!scale_by_frequency || !may_get_gradient(weight.value)) return Batched::first(rows);
  return Batched::first(scale_gradient_by_sample(rows, all, weight.size(0)));
}

// Shortens the rows that are named. Doing so twice changes nothing, so samples that share the table
// each see what they would in a loop.
void embedding_renorm_(const Batched& self, const Batched& indices, double max_norm, double p) {
  RULE_EXPECT(self.dim() == 2 && is_index(indices.dtype()),
              "the table must be a matrix, and the indices int32 or int64");
  const SymInt count = self.size(0);
  Tensor named = indices.lanes().to(at::kLong);
  named = at::where(named < 0, named + Scalar(count), named);
  require_all(in_range(named, count), "an index is out of range");
  Tensor tables = self.batch_first();
  if (!self.batched()) {
    at::embedding_renorm_(tables, named, max_norm, p);
    return;
  }
  named = named.reshape_symint({named.sym_size(0), indices.numel()});
  const c10::List<std::optional<Tensor>> places{lane_starts(batch_size(), 1, named), named};
  const Tensor rows = tables.index(places);
  const auto wide = at::promote_types(self.dtype(), at::kFloat);
  const Tensor norms = at::linalg_vector_norm(rows, p, -1, true, wide);
  const Tensor scales = at::where(norms > max_norm, max_norm / (norms + 1e-7), 1);
  tables.index_put_(places, cast(rows * scales, self.dtype()));
}

// The stand-in for an empty batch names row 0, which must stay as it is.
void skip_empty_batch(Call& call) {
  const bool empty = innermost_value(call[1].toTensor()).sym_numel() == 0;
  empty&& count_transforms(Transform::kVmap) > 0 ? call.finish({call[0]}) : call.stock();
}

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
  Tensor counts = in_range(indices, rows);
  if (padding >= 0) counts = counts.logical_and(indices != Scalar(padding));
  Tensor addends = expand_lanes(grad, lanes);
  if (sources.defined() && grad.sym_size(1) == 1) {
    counts = counts.logical_and(sources == 0);
    addends = addends.expand_symint({lanes, entries, width});
  } else if (sources.defined()) {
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
  // One more row takes the skipped entries. An index of -1 would not do: CUDA's kernel sizes its
  // buffers for as many distinct indices as the table has rows.
  const SymInt all = lanes * rows;
  const Tensor to = at::where(counts, indices + lane_starts(lanes, rows, indices), Scalar(all));
  Tensor sums;
  if (grad.is_cpu()) {  // The CPU's embedding kernel sets up an operator for each entry.
    const Tensor places = to.expand_symint({lanes, entries}).flatten().unsqueeze(1);
    sums = at::zeros_symint({all + 1, width}, grad.options())
               .scatter_add_(0, places.expand_symint({-1, width}), addends.flatten(0, 1));
  } else {
    sums = at::embedding_dense_backward_symint(addends, to, all + 1, /*padding_idx=*/all, false);
  }
  return {sums.narrow_symint(0, 0, all).unflatten_symint(0, {lanes, rows})};
}

const Fused fused({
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
  return table_gradient(addends, ids, Tensor(), scales, rows, padding);
}

// vmap has no sparse tensors, so a table that asks for a sparse gradient gets a dense one.
std::optional<Tensor> never_sparse(const Tensor& grad, const Tensor& indices, const SymInt& rows,
                                   const SymInt& padding, bool scale_by_frequency, bool sparse) {
  if (!sparse || scale_by_frequency || (batch_levels(grad) | batch_levels(indices)) == 0) {
    return std::nullopt;
  }
  return at::embedding_dense_backward_symint(grad, indices, rows, padding, false);
}

}  // namespace

Tensor table_gradient(const Tensor& grad, const Tensor& indices, const Tensor& sources,
                      const Tensor& scales, const SymInt& rows, const SymInt& padding) {
  return fused(grad, indices, sources, scales, rows, padding)[0];
}

Tensor over_frequencies(const Tensor& scales, const Tensor& indices, ScalarType dtype) {
  const Tensor counts = frequencies(indices).to(at::promote_types(dtype, at::kFloat));
  return scales.defined() ? scales / counts : counts.reciprocal();
}

RULES(rules) {
  rules.add<embedding>("embedding");
  rules.add<embedding_renorm_>("embedding_renorm_");
  rules.handle(Kind::kRewrite, skip_empty_batch, {"embedding_renorm_"});
  rules.decompose<embedding_backward>("embedding_dense_backward");
  rules.rewrite<never_sparse>("embedding_backward");
}

}  // namespace batchrules
