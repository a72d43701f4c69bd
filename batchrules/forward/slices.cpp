// Taking slices of a dimension, and putting them back.
#include "batchrules/core/indices.h"
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// self [..., size, ...], index [n] or [] -> [..., n, ...].
Batched index_select(const Batched& self, int64_t dim, const Batched& index) {
  RULE_EXPECT(index.dim() <= 1 && is_index(index.dtype()),
              "the index must be a vector of integers");
  RULE_EXPECT(self.dim() > 0 || index.numel() == 1, "a scalar takes one index");
  const Batched rows = self.at_least_1d(), places = index.at_least_1d();
  dim = c10::maybe_wrap_dim(dim, rows.dim());
  Batched result;
  if (!index.batched()) {
    result = Batched::first(rows.batch_first().index_select(dim + 1, places.value));
  } else if (!self.batched()) {
    const Tensor all = rows.value.index_select(dim, places.folded());
    result =
        Batched::at(all.unflatten_symint(dim, {batch_size(), places.size(0)}), dim).contiguous();
  } else {
    Shape line(rows.dim() + 1, 1), full = concat({batch_size()}, rows.sizes());
    line[0] = full[0];
    line[dim + 1] = full[dim + 1] = places.size(0);
    const Tensor each = cast(places.batch_first(), at::kLong).reshape_symint(line);
    result = Batched::first(rows.batch_first().gather(dim + 1, each.expand_symint(full)));
  }
  return self.dim() > 0 ? result : Batched::first(result.batch_first().squeeze(1));
}

// (self, src, dim, ...): both become [B, ...], and `dim` moves past B.
void put_back(Call& call) {
  const Batched self = Batched::unwrap(call[0].toTensor());
  RULE_EXPECT(self.dim() > 0, "the input must have a dimension");
  // These operators copy the whole storage and keep the strides, which must not overlap.
  call[0] = self.expanded().contiguous();
  call[1] = Batched::unwrap(call[1].toTensor()).expanded();
  call[2] = c10::maybe_wrap_dim(call[2].toInt(), self.dim()) + 1;
  call.dispatch();
  call.finish({Batched::first(call[0].toTensor()).wrap()});
}

// (grad, input_sizes, ...). The gradient broadcasts to the view's shape, and B must stay out of
// that.
Handler view_backward(int64_t dropped_dims) {
  return [=](Call& call) {
    const Batched grad = Batched::unwrap(call[0].toTensor());
    const int64_t rank = std::ssize(call[1].toListRef()) - dropped_dims;
    if (grad.dim() < rank) call[0] = Batched::first(grad.aligned(rank)).wrap();
    call.stock();
  };
}

// PyTorch's rule reads B as a plain integer, which ties a dynamic graph to one batch size.
Batched slice_backward(const Batched& grad, const Shape& sizes, int64_t dim, SymInt start,
                       SymInt end, SymInt step) {
  const int64_t rank = std::ssize(sizes);
  RULE_EXPECT(rank > 0 && grad.dim() <= rank, "grad does not fit input_sizes");
  return Batched::first(at::slice_backward_symint(grad.aligned(rank), concat({batch_size()}, sizes),
                                                  c10::maybe_wrap_dim(dim, rank) + 1, start, end,
                                                  step));
}

}  // namespace

RULES(rules) {
  rules.add<index_select>("index_select");
  rules.handle(Kind::kRule, put_back, {"slice_scatter", "select_scatter"});
  rules.add<slice_backward>("slice_backward");
  rules.handle(Kind::kRule, view_backward(1), {"select_backward", "diagonal_backward"});
}

}  // namespace batchrules
