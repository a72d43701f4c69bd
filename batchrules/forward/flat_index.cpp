// Operators that address a tensor as one row of elements, by index or by mask.
#include "batchrules/core/overlap.h"
#include "batchrules/core/pointwise.h"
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

// Those positions as one index for each dimension, for a tensor that flatten() would copy.
c10::List<std::optional<Tensor>> unravelled(const Tensor& self, const Tensor& places) {
  c10::List<std::optional<Tensor>> indices;
  for (int64_t dim = 0; dim < self.dim(); ++dim) {
    const SymInt stride = product(self.sym_sizes().slice(dim + 1));
    indices.push_back(places.div(stride, "floor").remainder(self.sym_size(dim)));
  }
  return indices;
}

bool is_one_row(const Tensor& self) { return self.dim() <= 1 || self.is_contiguous(); }

Tensor take(const Tensor& self, const Tensor& index) {
  const Tensor places = positions(self, index);
  return (is_one_row(self) ? self.flatten().gather(0, places)
                           : self.index(unravelled(self, places)))
      .reshape_as(index);
}

Tensor put_values(const Tensor& self, const Tensor& index, const Tensor& source) {
  RULE_EXPECT(source.sym_numel() == index.sym_numel() && source.dtype() == self.dtype(),
              "source must have the dtype of self, and an element for each index");
  return source.flatten();
}

Tensor put(const Tensor& self, const Tensor& index, const Tensor& source, bool accumulate) {
  const Tensor values = put_values(self, index, source), row = self.flatten(),
               places = positions(self, index);
  return (accumulate ? row.scatter_add(0, places, values) : row.scatter(0, places, values))
      .reshape_as(self);
}

void put_(const Tensor& self, const Tensor& index, const Tensor& source, bool accumulate) {
  check_writable(Batched::unwrap(self));
  check_no_overlap(Call::current());
  const Tensor values = put_values(self, index, source), places = positions(self, index);
  if (!is_one_row(self)) {
    self.index_put_(unravelled(self, places), values, accumulate);
  } else if (accumulate) {
    self.view(-1).scatter_add_(0, places, values);
  } else {
    self.view(-1).scatter_(0, places, values);
  }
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
  rules.decompose<put_>("put_");
  rules.decompose<masked_scatter>("masked_scatter");
  rules.decompose<nonzero_static>("nonzero_static");
}

}  // namespace batchrules
