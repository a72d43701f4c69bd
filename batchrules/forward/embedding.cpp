#include "batchrules/core/indices.h"
#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"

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

}  // namespace

RULES(rules) {
  rules.add<embedding>("embedding");
  rules.add<embedding_renorm_>("embedding_renorm_");
  rules.handle(Kind::kRewrite, skip_empty_batch, {"embedding_renorm_"});
}

}  // namespace batchrules
