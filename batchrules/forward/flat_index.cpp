// Operators that address a tensor as one row of elements, by index or by mask.
#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"

namespace batchrules {
namespace {

// Positions in the flattened `self`, as one row. Negative ones count from the end.
Tensor positions(const Tensor& self, const Tensor& index) {
  RULE_EXPECT(index.scalar_type() == at::kLong, "expected indices of dtype int64");
  const SymInt count = self.sym_numel();
  require_indices(index, -count, count);
  return index.flatten().remainder(count.max(1));
}

Tensor take(const Tensor& self, const Tensor& index) {
  return self.flatten().gather(0, positions(self, index)).reshape_as(index);
}

Tensor put(const Tensor& self, const Tensor& index, const Tensor& source, bool accumulate) {
  RULE_EXPECT(source.sym_numel() == index.sym_numel() && source.dtype() == self.dtype(),
              "source must have the dtype of self, and an element for each index");
  const Tensor row = self.flatten(), places = positions(self, index), values = source.flatten();
  return (accumulate ? row.scatter_add(0, places, values) : row.scatter(0, places, values))
      .reshape_as(self);
}

// The k-th true position takes element k of `source`.
Tensor masked_scatter(const Tensor& self, const Tensor& mask, const Tensor& source) {
  RULE_EXPECT(mask.scalar_type() == at::kBool && source.dtype() == self.dtype(),
              "expected a boolean mask, and a source with the dtype of self");
  const Shape shape = at::infer_size_symint(self.sym_sizes(), mask.sym_sizes());
  const Tensor seen = mask.expand_symint(shape).flatten().cumsum(0);
  require_all(seen.le(source.sym_numel()), "source has fewer elements than the mask has ones");
  if (source.sym_numel() == 0) return self.expand_symint(shape).clone();
  const Tensor taken = source.flatten().gather(0, (seen - 1).clamp_min(0));
  return at::where(mask, taken.reshape_symint(shape), self);
}

// [*S] -> [size, len(S)]
Tensor nonzero_static(const Tensor& self, const SymInt& size, int64_t fill) {
  RULE_EXPECT(size >= 0, "size must not be negative");
  const auto options = self.options().dtype(at::kLong);
  const Tensor wanted = self.flatten().ne(0);
  // Slot `size` collects what is not wanted or does not fit.
  const Tensor slots = at::where(wanted, wanted.cumsum(0) - 1, size).clamp_max(size);
  const Tensor found = at::full_symint({size + 1}, -1, options)
                           .scatter(0, slots, at::arange(self.sym_numel(), options))
                           .narrow_symint(0, 0, size)
                           .unsqueeze(1);
  Tensors columns{found.narrow(1, 0, 0)};
  for (int64_t dim = 0; dim < self.dim(); ++dim) {
    const SymInt stride = product(self.sym_sizes().slice(dim + 1)).max(1);
    columns.push_back(found.div(stride, "floor").remainder(self.sym_size(dim).max(1)));
  }
  return at::cat(columns, 1).masked_fill(found.lt(0), fill);
}

}  // namespace

RULES(rules) {
  rules.decompose<take>("take");
  rules.decompose<put>("put");
  rules.decompose<masked_scatter>("masked_scatter");
  rules.decompose<nonzero_static>("nonzero_static");
}

}  // namespace batchrules
