// Comparisons with a set of values, order statistics and hashes.
#include <ATen/native/TypeProperties.h>
#include <c10/util/ScopeExit.h>

#include "batchrules/core/indices.h"
#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"

namespace batchrules {
namespace {

// Each element is compared with the one candidate that a binary search finds for it.
Batched isin(const Tensor& elements, const Tensor& candidates, bool, bool invert) {
  const Batched self = Batched::unwrap(elements), set = Batched::unwrap(candidates);
  Call::current().probe();
  const ScalarType dtype = at::native::result_type(Tensors{elements, candidates});
  if (set.numel() == 0) return Batched::first(at::full_like(self.expanded(), invert, at::kBool));
  const auto rows = [&](const Batched& each) {
    return cast(each.expanded().detach(), dtype).unsqueeze(-1).flatten(1).contiguous();
  };
  if (!set.batched()) {  // Elements that are unique in a sample need not be so in the batch.
    return Batched::at(at::isin(cast(self.value, dtype).contiguous(),
                                cast(set.value, dtype).contiguous(), false, invert),
                       *self.batch_dim);
  }
  const Tensor values = rows(self), sorted = std::get<0>(rows(set).sort(1));
  // NaN sorts last, but would mislead the search.
  const double inf = std::numeric_limits<double>::infinity();
  const Tensor place = at::searchsorted(sorted.nan_to_num(inf, inf, -inf), values);
  const Tensor nearest = sorted.gather(1, place.clamp_max(set.numel() - 1));
  const Tensor found = invert ? nearest.ne(values) : nearest.eq(values);
  return Batched::first(found.reshape_symint(concat({batch_size()}, self.sizes())));
}

Tensor isin_number(const Tensor& elements, const Scalar& candidate, bool, bool invert) {
  Call::current().probe();
  return invert ? elements.ne(candidate) : elements.eq(candidate);
}

Tensor number_isin(const Scalar& element, const Tensor& candidates, bool, bool invert) {
  Call::current().probe();
  const Tensor found = candidates.eq(element).any();
  return invert ? ~found : found;
}

// (self, dims, keepdim). To these two an empty list means no dimension, and not all of them.
void truth_over_dims(Call& call) {
  if (call[1].isNone() || !call[1].toListRef().empty()) return call.stock();
  const Batched self = Batched::unwrap(call[0].toTensor());
  call[0] = self.value;
  call.dispatch();
  call[0] = wrap_batched(call[0].toTensor(), self.batch_dim);
}

void searchsorted(Call& call) {
  RULE_EXPECT(call[0].toTensor().dim() > 0, "the sorted sequence must have a dimension");
  call.stock();
}

// max(), min() and the medians of a whole sample. PyTorch's rules reduce along a dimension, which
// sends the derivative to one of several equal elements where the loop shares it among them.
void order_statistic(Call& call) {
  const Tensor self = call[0].toTensor();
  const bool differentiated = may_get_gradient(self) || count_transforms(Transform::kJvp) > 0 ||
                              innermost_value(self)._fw_grad(0).defined();
  if (!self.is_floating_point() || !differentiated) return call.stock();
  call[0] = self.detach();
  call.stock();
  const Tensor value = call[0].toTensor();
  const Tensor ties = self.eq(value) | (self.isnan() & value.isnan());
  // The mean of the ties, taken as their distance from the value so that nothing is rounded.
  const Tensor base = at::where(value.isfinite(), value, 0);
  call.finish({base - at::where(ties, base - self, 0).sum() / ties.sum()});
}

// (self, dim, keepdim). Without a dim PyTorch's rules flatten the sample, and keep one dimension.
void keep_all_dims(Call& call) {
  const Dims ones(call[0].toTensor().dim(), 1);
  const bool flattened = call[1].isNone() && call[2].toBool();
  call.stock();
  if (!flattened) return;
  for (auto& result : call.values()) result = result.toTensor().reshape(ones);
}

thread_local bool in_quantile = false;

// (self, q, ...). The definition cannot check a q whose values it cannot read.
void quantile(Call& call) {
  const Tensor q = call[1].toTensor();
  if (batch_levels(q) != 0) require_all(q.ge(0) & q.le(1), "q values must be in the range [0, 1]");
  const bool before = std::exchange(in_quantile, true);
  const auto restore = c10::make_scope_exit([&] { in_quantile = before; });
  call.dispatch_to(c10::DispatchKey::CompositeImplicitAutograd);
}

// Autograd would expand the definition before a vmap level saw the call.
void quantile_in_front(Call& call) {
  batch_levels(call[1].toTensor()) != 0 ? quantile(call) : call.stock();
}

// In older releases the definition checks q all the same, by asking whether its test equals true.
void answer_quantile(Call& call) { in_quantile ? call.finish({true}) : call.stock(); }

// No dimensions means all of them.
Batched hash_tensor(const Batched& self, Dims dims, bool keepdim, int64_t mode) {
  if (dims.empty()) dims = dim_range(0, std::max<int64_t>(self.dim(), 1));
  for (auto& dim : dims) dim = self.physical(dim);
  return Batched::first(
      at::hash_tensor(self.at_least_1d().batch_first(), dims, keepdim && self.dim() > 0, mode));
}

}  // namespace

RULES(rules) {
  rules.add<isin>("isin.Tensor_Tensor");
  rules.decompose<isin_number>("isin.Tensor_Scalar");
  rules.decompose<number_isin>("isin.Scalar_Tensor");
  rules.handle(Kind::kRule, truth_over_dims, {"all.dims", "any.dims"});
  rules.handle(Kind::kRule, searchsorted, {"searchsorted.Tensor"});
  rules.handle(Kind::kDecomposition, order_statistic, {"max", "min", "median", "nanmedian"});
  rules.add<hash_tensor>("hash_tensor");
  rules.handle(Kind::kDecomposition, keep_all_dims, {"argmax", "argmin", "aminmax"});
  rules.handle(Kind::kDecomposition, quantile, {"quantile", "nanquantile"});
  rules.handle(Kind::kRewrite, quantile_in_front, {"quantile", "nanquantile"});
  rules.handle(Kind::kDecomposition, answer_quantile, {"equal"});
  rules.composite({"isclose", "quantile.scalar", "nanquantile.scalar"});
}

}  // namespace batchrules
