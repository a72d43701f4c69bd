// x[mask] = values, with a mask for each sample. The derivative of the values is grad[mask], whose
// shape depends on the mask, so the assignment is written with where().
#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"
#include "batchrules/rewrites/scalar_index.h"

namespace batchrules {
namespace {

// self [*A, *M, *Z], mask [*M], and values that broadcast to [*A, count, *Z]. `after` is len(Z).
Tensor put_by_mask(const Tensor& self, const Tensor& mask, int64_t after, Tensor values,
                   bool accumulate) {
  const int64_t before = self.dim() - mask.dim() - after, rank = before + 1 + after;
  RULE_CHECK(values.dim() <= rank, "the values have more dimensions than is selected");
  RULE_CHECK(values.dtype() == self.dtype(), "the values must have the destination's dtype");
  if (values.dim() == 0) values = values.to(self.device());
  while (values.dim() < rank) values = values.unsqueeze(0);

  const SymInt count = values.sym_size(before);
  if (count != 1) {
    require_all(mask.sum().eq(count), c10::str("the mask must select ", count, " places"));
    if (count == 0) return self.clone();
    values = values.index_select(before, (mask.flatten().cumsum(0) - 1).clamp_min(0));
  }
  values = values.unflatten_symint(before, count == 1 ? Shape(mask.dim(), 1) : mask.sym_sizes());
  RULE_CHECK(at::is_expandable_to(values.sym_sizes(), self.sym_sizes()),
             "the values do not broadcast to what is selected");
  const Tensor places = mask.reshape_symint(concat(mask.sym_sizes(), Shape(after, 1)));
  return at::where(places, accumulate ? self + values : values, self);
}

// (self, indices, values, accumulate)
void index_put(Call& call) {
  const Tensor self = call[0].toTensor(), values = call[2].toTensor();
  if (call.writes(0) && move_scalar_indices(call)) {
    call.dispatch();
    return call.finish({self});
  }
  const auto indices = adapter::from_value<Tensors>(call[1]);
  const auto first = std::ranges::find_if(indices, &Tensor::defined);
  if (std::ranges::count_if(indices, &Tensor::defined) != 1) return call.stock();
  const Tensor& mask = *first;
  const int64_t before = first - indices.begin(), after = self.dim() - before - mask.dim();
  if (mask.scalar_type() != at::kBool || batch_levels(mask) == 0 || mask.dim() == 0 || after < 0 ||
      self.sym_sizes().slice(before, mask.dim()) != mask.sym_sizes()) {
    return call.stock();
  }
  // The rule at the vmap level takes a constant that is the same at all places.
  if (!values.requires_grad() && (values.dim() <= after || values.sym_numel() == 1)) {
    return call.stock();
  }
  const Tensor result = put_by_mask(self, mask.to(self.device()), after, values, call[3].toBool());
  call.finish({call.writes(0) ? self.copy_(result) : result});
}

}  // namespace

RULES(rules) { rules.handle(Kind::kRewrite, index_put, {"index_put", "index_put_"}); }

}  // namespace batchrules
