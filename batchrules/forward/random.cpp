// Operators that draw numbers, other than those of layers.
#include "batchrules/forward/random.h"

#include "batchrules/core/empty_batch.h"
#include "batchrules/core/rules.h"
#include "batchrules/forward/layout.h"

namespace batchrules {
namespace {

// (self, ...), whose values are not read. PyTorch's overloads with a generator ignore `randomness`.
void draw_like(Call& call) {
  check_randomness();
  if (any_tensor(call.values().subspan(1), is_batched)) return call.stock();  // A bound each.
  in_memory_format(call, [&] {
    const Batched self = Batched::unwrap(call[0].toTensor());
    const bool each = randomness() == Randomness::kDifferent;
    if (each) {
      call[0] = self.expanded();
    } else if (self.batched()) {  // Numbers are drawn in memory order, so a sample's layout counts.
      call[0] = batch_size() == 0 ? self.value.new_empty_symint(self.sizes())
                                  : self.batch_first().select(0, 0);
    }
    call.dispatch();
    if (each) call[0] = Batched::first(call[0].toTensor()).wrap();
  });
}

// PyTorch's rules for these need at least one sample.
void draw_some(Call& call) {
  if (!needs_stand_in(call)) return call.stock();
  run_on_stand_in(call, [&] { call.stock(); });
}

// The batch would pass for the categories.
void multinomial(Call& call) {
  RULE_EXPECT(call[0].toTensor().dim() > 0, "the probabilities must have a dimension");
  draw_some(call);
}

// (self, p, generator)
void bernoulli_(Call& call) {
  RULE_EXPECT(call[1].toTensor().dim() <= call[0].toTensor().dim(),
              "p has more dimensions than its destination");
  call.stock();
}

}  // namespace

void check_randomness() {
  RULE_CHECK(randomness() != Randomness::kError,
             "vmap: called random operation while in randomness error mode. Pass "
             "randomness=\"different\" or randomness=\"same\" to vmap.");
}

RULES(rules) {
  rules.handle(
      Kind::kRandom, draw_like,
      {"rand_like", "rand_like.generator", "randn_like", "randn_like.generator", "randint_like",
       "randint_like.generator", "randint_like.low_dtype", "randint_like.low_generator_dtype",
       "randint_like.Tensor", "randint_like.Tensor_generator"});
  // What functionalization turns draws in place into.
  rules.handle(Kind::kRandom, draw_like,
               {"uniform", "normal_functional", "exponential", "geometric", "cauchy", "log_normal",
                "random", "random.from", "random.to"});
  rules.handle(Kind::kRandom, draw_some,
               {"randperm", "randperm.generator", "normal.Tensor_Tensor"});
  rules.handle(Kind::kRandom, multinomial, {"multinomial"});
  rules.handle(Kind::kRandom, bernoulli_, {"bernoulli_.Tensor"});
}

}  // namespace batchrules
