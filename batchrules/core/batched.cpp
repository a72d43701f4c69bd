#include "batchrules/core/batched.h"

namespace batchrules {

Batched Batched::unfolded(const Tensor& value, int64_t dim) {
  if (!value.defined()) return {};
  dim = c10::maybe_wrap_dim(dim, value.dim());
  const SymInt batch = batch_size();
  return at(value.unflatten_symint(dim, {batch, value.sym_size(dim) / batch}), dim);
}

Batched Batched::unwrap(const Tensor& logical) {
  auto [value, batch_dim] = unwrap_batched(logical);
  return {std::move(value), batch_dim};
}

SymInt Batched::size(int64_t dim) const {
  dim = c10::maybe_wrap_dim(dim, this->dim(), /*wrap_scalar=*/false);
  return value.sym_size(dim + (batched() && dim >= *batch_dim));
}

Shape Batched::sizes() const {
  Shape shape = value.sym_sizes().vec();
  if (batched()) shape.erase(shape.begin() + *batch_dim);
  return shape;
}

Tensor Batched::batch_first() const {
  return batch_dim.value_or(0) == 0 ? value : value.movedim(*batch_dim, 0);
}

Tensor Batched::lanes() const {
  return batched() || !defined() ? batch_first() : value.unsqueeze(0);
}

Tensor Batched::expanded() const {
  if (batched() || !defined()) return batch_first();
  return value.expand_symint(concat({batch_size()}, value.sym_sizes()));
}

Tensor Batched::folded(int64_t dim) const {
  if (!defined()) return value;
  dim = c10::maybe_wrap_dim(dim, this->dim(), /*wrap_scalar=*/false);
  const Tensor all = batched() ? value : expanded();
  const int64_t from = batch_dim.value_or(0);
  return (from == dim ? all : all.movedim(from, dim)).flatten(dim, dim + 1);
}

Tensor Batched::aligned(int64_t rank) const {
  Tensor result = batch_first();
  while (batched() && result.dim() <= rank) result = result.unsqueeze(1);
  return result;
}

Batched Batched::at_least_1d() const {
  return dim() > 0 ? *this : Batched{value.unsqueeze(-1), batch_dim};
}

}  // namespace batchrules
