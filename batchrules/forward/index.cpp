// Operators that write along one dimension. Indices never cross the batch dimension, so the
// kernels check them sample by sample.
#include "batchrules/forward/index.h"

#include "batchrules/core/indices.h"
#include "batchrules/core/leading.h"
#include "batchrules/core/overlap.h"
#include "batchrules/core/pointwise.h"
#include "batchrules/core/result_layout.h"
#include "batchrules/core/sample_values.h"

namespace batchrules {
namespace {

// (self, dim, ...) in place, where all tensors have one rank: each becomes [B, *S].
void along_dim_in_place(Call& call) {
  const IValue destination = call[0];
  const Batched self = Batched::unwrap(destination.toTensor());
  check_writable(self);
  check_no_overlap(call);
  const int64_t dim = call[1].toInt();
  call[1] = self.physical(dim);
  // The kernel would stop at a bad index with the samples before it written.
  if (call[2].isTensor()) {
    const Tensor index = Batched::unwrap(call[2].toTensor()).value;
    require_all(in_range(index, self.at_least_1d().size(dim)), "an index is out of range");
  }
  for (auto& value : call.values()) {
    value = map_tensors(
        value, [](const Tensor& each) { return Batched::unwrap(each).at_least_1d().expanded(); });
  }
  dispatch_batch_first(call, destination);
}

// Whether `source` is `self` with a slice along `dim` for each index.
bool has_slices(const Batched& self, int64_t dim, const Batched& index, const Batched& source) {
  if (self.dim() == 0 || index.dim() != 1 || index.dtype() != at::kLong) return false;
  Shape shape = self.sizes();
  shape[dim] = index.numel();
  return source.sizes() == shape && source.dtype() == self.dtype();
}

// Each does the work of one index operator, in place, with an index for every element of `source`.
using Scatter = void (*)(Call&, const Tensor& self, int64_t dim, const Tensor& index,
                         const Tensor& source);

void copy_slices(Call&, const Tensor& self, int64_t dim, const Tensor& index,
                 const Tensor& source) {
  self.scatter_(dim, index, source);
}

void add_slices(Call& call, const Tensor& self, int64_t dim, const Tensor& index,
                const Tensor& source) {
  const Scalar alpha = call[4].toScalar();
  const bool unscaled = !alpha.isSymbolic() && (alpha.equal(1) || alpha.equal(true));
  self.scatter_add_(dim, index, unscaled ? source : cast(source * alpha, source.scalar_type()));
}

void reduce_slices(Call& call, const Tensor& self, int64_t dim, const Tensor& index,
                   const Tensor& source) {
  const auto reduce = call[4].toStringView();
  RULE_EXPECT(reduce != "sum", "reduce must be prod, mean, amax or amin");
  self.scatter_reduce_(dim, index, source, reduce, call[5].toBool());
}

// A copy of `self` that can take the values of `index` and `source`, whichever outer transforms
// these belong to.
Tensor writable_copy(const Tensor& self, const Tensor& index, const Tensor& source) {
  if ((batch_levels(index) | batch_levels(source)) & ~batch_levels(self)) {
    const Tensor carrier = source.new_empty({}) * index.new_empty({}, source.options());
    return carrier.new_empty_symint(self.sym_sizes()).copy_(self);
  }
  return self.clone(at::MemoryFormat::Contiguous);
}

// (self, dim, index [K], source [..., K, ...], ...)
template <Scatter scatter>
void by_slices(Call& call) {
  const IValue destination = call[0];
  const auto self = Batched::unwrap(destination.toTensor());
  const auto index = Batched::unwrap(call[2].toTensor());
  const auto source = Batched::unwrap(call[3].toTensor());
  const int64_t dim = c10::maybe_wrap_dim(call[1].toInt(), self.dim());
  if (call.writes(0)) {
    check_writable(self);
    check_no_overlap(call);
  }
  if (!has_slices(self, dim, index, source)) call.probe();

  // The kernel of index_reduce fails on some expanded sources.
  const bool scatters = index.batched() || call.name().starts_with("aten::index_reduce");
  if (call.writes(0) || scatters) require_indices(index.value, 0, self.at_least_1d().size(dim));

  Tensor result = self.at_least_1d().expanded();
  const Tensor slices = source.at_least_1d().expanded();
  if (scatters) {
    Shape shape(slices.dim(), 1);
    shape[0] = batch_size();
    shape[dim + 1] = index.numel();
    const Tensor places = cast(index.expanded(), at::kLong).reshape_symint(shape);
    if (!call.writes(0)) result = writable_copy(result, places, slices);
    scatter(call, result, dim + 1, places.expand_as(slices), slices);
  } else {
    call[0] = result;
    call[1] = dim + 1;
    call[3] = slices;
    call.dispatch();
    result = call[0].toTensor();
  }
  if (call.writes(0)) return call.finish({destination});
  call.finish({wrap_batched(self.dim() == 0 ? result.squeeze(1) : result, 0)});
}

// True at the indices, shaped to broadcast along `dim` of self.
Tensor index_mask(const Tensor& self, int64_t dim, const Tensor& index) {
  RULE_EXPECT(index.dim() <= 1 && index.scalar_type() == at::kLong,
              "expected a vector of indices of dtype int64");
  dim = c10::maybe_wrap_dim(dim, self.dim());
  const SymInt count = self.dim() == 0 ? 1 : self.sym_size(dim);
  require_indices(index, -count, count);
  Shape shape(self.dim(), 1);
  if (self.dim() > 0) shape[dim] = count;
  return at::zeros_symint({count}, self.options().dtype(at::kBool))
      .scatter(0, index.flatten().remainder(count.max(1)), true)
      .reshape_symint(shape);
}

Tensor index_fill(const Tensor& self, int64_t dim, const Tensor& index, const Scalar& value) {
  return laid_out_as(self.masked_fill(index_mask(self, dim, index), value), self);
}

// (self, dim, index, value), in place. It writes the slices that are named, and no others.
void fill_slices_(Call& call) {
  const IValue destination = call[0];
  const Batched given = Batched::unwrap(destination.toTensor()), self = given.at_least_1d();
  const Batched index = Batched::unwrap(call[2].toTensor());
  const Batched value = call[3].isTensor() ? Batched::unwrap(call[3].toTensor()) : Batched();
  check_writable(self);
  RULE_EXPECT(index.dim() <= 1 && index.dtype() == at::kLong,
              "expected a vector of indices of dtype int64");
  const bool complex = value.defined() ? value.value.is_complex() : call[3].toScalar().isComplex();
  RULE_EXPECT((!value.defined() || value.dim() == 0) && (self.value.is_complex() || !complex),
              "expected a value without dimensions that fits the dtype of self");
  const int64_t dim = self.physical(call[1].toInt());
  const Tensor all = self.batch_first();
  const SymInt count = all.sym_size(dim);
  require_indices(index.value, -count, count);

  Shape shape(all.dim(), 1), sizes = all.sym_sizes().vec();
  shape[0] = index.batched() ? batch_size() : 1;
  shape[dim] = sizes[dim] = index.numel();
  const Tensor places =
      index.batch_first().remainder(count.max(1)).reshape_symint(shape).expand_symint(sizes);
  if (!value.defined()) {
    all.scatter_(dim, places, call[3].toScalar());
  } else if (may_get_gradient(value.value)) {
    // The gradient of a scattered value would count an index as often as it is named.
    const Tensor mask = at::zeros_symint(all.sym_sizes(), all.options().dtype(at::kBool))
                            .scatter(dim, places, true);
    all.copy_(at::where(mask, value.aligned(self.dim()).to(all.options()), all));
  } else {
    // A copy, since it may be an element of self.
    all.scatter_(dim, places,
                 value.aligned(self.dim()).to(all.options(), false, true).expand_symint(sizes));
  }
  call.finish({destination});
}

}  // namespace

Tensor fill_by_mask(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& value) {
  RULE_EXPECT(value.dim() == 0 && (self.is_complex() || !value.is_complex()),
              "expected a value without dimensions that fits the dtype of self");
  return laid_out_as(at::where(index_mask(self, dim, index), value.to(self.options()), self), self);
}

RULES(rules) {
  rules.handle(Kind::kRule, along_dim_in_place,
               {"scatter_.src", "scatter_.value", "scatter_.reduce", "scatter_.value_reduce",
                "scatter_add_", "scatter_reduce_.two", "cumsum_", "cumprod_"});
  rules.handle(Kind::kRule, by_slices<copy_slices>, {"index_copy", "index_copy_"});
  rules.handle(Kind::kRule, by_slices<add_slices>, {"index_add", "index_add_"});
  rules.handle(Kind::kRule, by_slices<reduce_slices>, {"index_reduce", "index_reduce_"});
  rules.decompose<index_fill>("index_fill.int_Scalar");
  rules.decompose<fill_by_mask>("index_fill.int_Tensor");
  rules.handle(Kind::kRule, fill_slices_, {"index_fill_.int_Scalar", "index_fill_.int_Tensor"});
}

}  // namespace batchrules
