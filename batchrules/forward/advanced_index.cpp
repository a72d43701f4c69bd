// Reading and writing through lists of index tensors, as in x[:, i, j].
#include "batchrules/core/indices.h"
#include "batchrules/core/overlap.h"
#include "batchrules/core/pointwise.h"
#include "batchrules/core/sample_values.h"

namespace batchrules {
namespace {

using Indices = c10::List<std::optional<Tensor>>;

bool is_mask(const Batched& index) {
  return index.dtype() == at::kBool || index.dtype() == at::kByte;
}

// A sample's selection is [*before, *I, *after]. I is the shape that the indices broadcast to, and
// `before` is empty unless the indexed dimensions are neighbours. Indexing B as well can part them,
// so they are moved to the front, and the physical selection is always [B, *I, *before, *after].
struct Selection {
  Selection(const Batched& self, const std::vector<Batched>& given) : given(given) {
    Dims others;
    int64_t dim = 0;
    for (const auto& index : given) {
      if (!index.defined()) {
        others.push_back(++dim);
        continue;
      }
      for (int64_t n = is_mask(index) ? index.dim() : 1; n > 0; --n) order.push_back(++dim);
      index_rank = std::max<int64_t>(index_rank, is_mask(index) ? 1 : index.dim());
      batched |= index.batched();
      batched_mask |= is_mask(index) && (index.batched() || batch_levels(index.value) != 0);
    }
    RULE_EXPECT(dim <= self.dim(), "there are more indices than dimensions");
    indexed = std::ssize(order) - 1;
    if (indexed > 0 && order.back() - order[1] + 1 == indexed) before = order[1] - 1;
    while (dim < self.dim()) others.push_back(++dim);
    rank = index_rank + std::ssize(others);
    order.insert(order.end(), others.begin(), others.end());
  }

  // The indices for all.permute(order), where all is [B, *S].
  Indices with_batch() const {
    Indices list;
    list.push_back(std::nullopt);
    for (const auto& index : given) {
      if (!index.defined()) continue;
      const Tensor aligned = index.aligned(index_rank);
      if (index.batched() && !list.get(0)) list.set(0, lane_starts(batch_size(), 1, aligned));
      list.push_back(aligned);
    }
    return list;
  }
  // The indices for a shared tensor, whose selection is then [*before, B, *I, *after].
  Indices as_given() const {
    Indices list;
    for (const auto& index : given) {
      list.push_back(index.defined() ? std::optional(index.aligned(index_rank)) : std::nullopt);
    }
    return list;
  }

  // Exchanges the `first` dimensions after B with the `second` that follow them.
  static Tensor exchange(const Tensor& all, int64_t first, int64_t second) {
    if (first == 0 || second == 0) return all;
    return all.movedim(dim_range(1, 1 + first), dim_range(1 + second, 1 + second + first));
  }

  const std::vector<Batched>& given;
  Dims order{0};  // B, the indexed dimensions, the others.
  int64_t indexed = 0, index_rank = 0, before = 0, rank = 0;
  bool batched = false, batched_mask = false;  // The mask, at any level.
};

// (self, indices)
void index_get(Call& call) {
  const Batched self = Batched::unwrap(call[0].toTensor());
  const auto indices = adapter::from_value<std::vector<Batched>>(call[1]);
  const Selection selection(self, indices);
  // A mask of each sample's own selects a shape of its own, which PyTorch explains.
  if (selection.batched_mask || selection.indexed == 0) return call.stock();
  if (!self.batched()) {
    call[1] = selection.as_given();
    call.dispatch();
    return call.finish({Batched::at(call[0].toTensor(), selection.before).wrap()});
  }
  if (!selection.batched && selection.before > 0) {  // B is one more dimension before.
    Indices list = selection.as_given();
    list.insert(list.begin(), std::nullopt);
    call.restart({self.batch_first(), list});
    call.dispatch();
    return call.finish({Batched::first(call[0].toTensor()).wrap()});
  }
  call.restart({self.batch_first().permute(selection.order), selection.with_batch()});
  call.dispatch();
  const Tensor all =
      Selection::exchange(call[0].toTensor(), selection.index_rank, selection.before);
  // A batch in the middle upsets the order in which the kernel lays its result out.
  call.finish({Batched::first(self.batch_dim == 0 ? all : all.contiguous()).wrap()});
}

// x[mask] = values, where all selected places get the same values: the count does not matter then.
std::optional<Tensor> put_by_mask(const Batched& self, const Selection& selection,
                                  const Batched& values, bool accumulate) {
  const auto defined = [](const Batched& index) { return index.defined(); };
  const auto& given = selection.given;
  const int64_t after = selection.rank - selection.before - 1;
  if (std::count_if(given.begin(), given.end(), defined) != 1) return std::nullopt;
  if (values.dim() > after && values.numel() != 1) return std::nullopt;

  const Batched& mask = given[selection.before];
  const Shape sizes = self.sizes();
  const auto rest = c10::SymIntArrayRef(sizes).slice(selection.before);
  RULE_EXPECT(rest.slice(0, mask.dim()).equals(mask.sizes()), "the mask has the wrong shape");
  RULE_EXPECT(values.dtype() == self.dtype(), "the values must have the destination's dtype");
  RULE_EXPECT(values.numel() == 1 || at::is_expandable_to(values.sizes(), rest.slice(mask.dim())),
              "the values do not broadcast to what is selected");
  Tensor where = mask.lanes().to(self.value.device(), at::kBool);
  for (int64_t i = 0; i < after; ++i) where = where.unsqueeze(-1);
  const Tensor old = self.batch_first(), put = values.aligned(self.dim()).to(old.device());
  return at::where(Batched::first(where).aligned(self.dim()), accumulate ? old + put : put, old);
}

// The kernel would stop at a bad index with the samples before it written.
void check_bounds(const Batched& self, const Selection& selection) {
  const auto is_empty = [](const Batched& each) { return each.defined() && each.numel() == 0; };
  if (is_empty(self) || std::ranges::any_of(selection.given, is_empty)) return;
  int64_t dim = 0;
  for (const auto& index : selection.given) {
    if (index.defined() && is_index(index.dtype())) {
      require_indices(index.value, -self.size(dim), self.size(dim));
    }
    dim += index.defined() && is_mask(index) ? index.dim() : 1;
  }
}

// (self, indices, values, accumulate, ...)
void index_put(Call& call) {
  const IValue destination = call[0];
  const Batched self = Batched::unwrap(call[0].toTensor());
  const Batched values = Batched::unwrap(call[2].toTensor());
  const auto indices = adapter::from_value<std::vector<Batched>>(call[1]);
  const Selection selection(self, indices);
  if (call.writes(0)) check_writable(self);
  if (selection.indexed == 0) return call.stock();
  RULE_EXPECT(values.dim() <= selection.rank, "the values have more dimensions than is selected");

  if (selection.batched_mask) {
    const auto result = put_by_mask(self, selection, values, call[3].toBool());
    if (!result) return call.stock();
    if (call.writes(0)) self.batch_first().copy_(*result);
    return call.finish({call.writes(0) ? destination : Batched::first(*result).wrap()});
  }
  if (call.writes(0)) {
    check_no_overlap(call);
    check_bounds(self, selection);
  }
  call[0] = self.expanded().permute(selection.order);
  call[1] = selection.with_batch();
  if (values.value.dim() > 0) {
    Tensor lanes = Batched::first(values.lanes()).aligned(selection.rank);
    if (values.dim() == 0) lanes = lanes.to(self.value.device());  // It may come from the CPU.
    call[2] = Selection::exchange(lanes, selection.before, selection.index_rank);
  }
  call.dispatch();
  if (call.writes(0)) return call.finish({destination});
  const Tensor all = call[0].toTensor().movedim(dim_range(0, self.dim() + 1), selection.order);
  call.finish({Batched::first(all).wrap()});
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRule, index_get, {"index.Tensor", "_unsafe_index.Tensor"});
  rules.handle(Kind::kRule, index_put,
               {"index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"});
}

}  // namespace batchrules
