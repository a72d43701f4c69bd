#include "batchrules/core/pointwise.h"
#include "batchrules/forward/random.h"

namespace batchrules {
namespace {

// -> the result, and the mask of what is kept.
std::tuple<Batched, Batched> native_dropout(const Batched& self, double p,
                                            std::optional<bool> train) {
  const bool draws = train.value_or(true);
  if (draws) check_randomness();
  const bool each = draws && randomness() == Randomness::kDifferent;
  if (each || !draws || !self.batched()) {
    const Batched input = each ? Batched::first(self.expanded()) : self;
    const auto [result, mask] = at::native_dropout(input.batch_first(), p, train);
    // The mask of an input without elements has that input's dtype, but B = 0 must not count.
    return {input.like(result), input.like(self.numel() == 0 ? mask : cast(mask, at::kBool))};
  }
  // One mask, drawn as for a single sample, so that a seed gives what it gives without vmap.
  const Tensor sample = at::ones_symint(self.sizes(), self.value.options());
  const Tensor mask = std::get<1>(at::native_dropout(sample, p, train));
  const Tensor result = (self.batch_first() * mask).mul_(p == 1 ? 0 : 1 / (1 - p));
  return {Batched::first(result), Batched::shared(mask)};
}

// It draws nothing, but PyTorch's own rule sits among the random ones.
void native_dropout_backward(Call& call) {
  if (!any_tensor(call.values(), is_batched)) return call.dispatch();
  Pointwise{.expands = true}(call);
}

}  // namespace

RULES(rules) {
  rules.random<native_dropout>("native_dropout");
  rules.handle(Kind::kRandom, native_dropout_backward, {"native_dropout_backward"});
}

}  // namespace batchrules
