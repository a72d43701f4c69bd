// Losses that compare each element with a target and then reduce.
#pragma once

#include "batchrules/core/pointwise.h"

namespace batchrules {

// Returns the reduction that argument `index` asks for, and leaves "none" in its place.
inline int64_t take_reduction(Call& call, size_t index) {
  const int64_t reduction = call[index].toInt();
  RULE_EXPECT(reduction >= 0 && reduction < at::Reduction::END, "the reduction is unknown");
  call[index] = int64_t{at::Reduction::None};
  return reduction;
}

// Binary cross entropy pairs elements after dropping dimensions of size 1, and broadcasts nothing
// into its input. Gives `argument` the input's shape.
inline void match_to_input(IValue& argument, const Batched& input) {
  const Batched given = Batched::unwrap(argument.toTensor());
  if (given.dim() == 0 || given.sizes() == input.sizes()) return;
  const auto squeezed = [](Shape shape) {
    std::erase_if(shape, [](const SymInt& size) { return size == 1; });
    return shape;
  };
  const Shape from = squeezed(given.sizes()), to = squeezed(input.sizes());
  RULE_EXPECT(from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin()),
              "the shapes of the arguments do not match");
  const Shape batch = given.batched() ? Shape{batch_size()} : Shape{};
  const Tensor rows = given.like(given.batch_first().reshape_symint(concat(batch, from)))
                          .aligned(std::ssize(to))
                          .expand_symint(concat(batch, to));
  argument = given.like(rows.reshape_symint(concat(batch, input.sizes()))).wrap();
}

// The weight of binary cross entropy multiplies the result in place: it changes neither its shape
// nor its dtype. Returns it, and leaves none in its place.
inline Batched take_weight(Call& call, size_t index, const Batched& input) {
  const auto weight = adapter::from_value<Batched>(call[index]);
  RULE_EXPECT(!weight.defined() || at::is_expandable_to(weight.sizes(), input.sizes()),
              "the weight does not broadcast to the input's shape");
  call[index] = IValue();
  return weight;
}

inline Batched weighted(const Batched& result, const Batched& weight) {
  if (!weight.defined()) return result;
  const Tensor product = result.batch_first() * weight.aligned(result.dim());
  const Tensor narrowed = cast(product, result.dtype());
  return weight.batched() ? Batched::first(narrowed) : result.like(narrowed);
}

// For kernels that write into a tensor made like their input: promotion may have widened a scalar.
inline Batched in_dtype_of(const Batched& input, const Batched& result) {
  if (input.dim() > 0) return result;
  return {cast(result.value, input.dtype()), result.batch_dim};
}

// Runs the unreduced operator, whose kernel may not broadcast.
inline Batched run_elementwise(Call& call) {
  any_tensor(call.values(), is_batched) ? Pointwise{.expands = true}(call) : call.dispatch();
  return Batched::unwrap(call[0].toTensor());
}

}  // namespace batchrules
