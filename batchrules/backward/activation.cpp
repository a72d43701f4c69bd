#include "batchrules/core/pointwise.h"

namespace batchrules {
namespace {

// For a backward operator that multiplies its first argument by a costly function of argument
// `point`. Where the samples share the point, as in jacrev, that slope is computed once.
Handler with_shared_slope(size_t point, Pointwise otherwise = {}) {
  return [=](Call& call) {
    const Tensor self = call[point].toTensor();
    const Batched grad = Batched::unwrap(call[0].toTensor());
    // A narrower slope would be rounded before it is used.
    const bool wide = grad.dtype() == at::kFloat || grad.dtype() == at::kDouble;
    if (is_batched(self) || !wide || self.scalar_type() != grad.dtype() ||
        self.device() != grad.value.device()) {
      return otherwise(call);
    }
    call[0] = at::ones_like(self);
    call.dispatch();
    call.finish({Batched::first(grad.aligned(self.dim()) * call[0].toTensor()).wrap()});
  };
}

// Every tensor becomes [B, ...], as a view, and `dim`, the last argument, moves past B.
Handler along_halved_dim(size_t input) {
  return [=](Call& call) {
    const Batched self = Batched::unwrap(call[input].toTensor());
    RULE_EXPECT(self.dim() > 0, "the input must have a dimension");
    IValue& dim = call.values().back();
    const int64_t physical = c10::maybe_wrap_dim(dim.toInt(), self.dim()) + 1;
    Stack arguments;
    for (const auto& argument : call.values().first(call.values().size() - 1)) {
      const Batched each = Batched::unwrap(argument.toTensor());
      RULE_EXPECT(each.dim() <= self.dim(), "an argument has more dimensions than the input");
      arguments.emplace_back(Batched::first(each.expanded()).aligned(self.dim()));
    }
    arguments.emplace_back(physical);
    call.restart(std::move(arguments));
    call.dispatch();
    call.finish({Batched::first(call[0].toTensor()).wrap()});
  };
}

}  // namespace

RULES(rules) {
  // clang-format off
  pointwise(rules, {
      "threshold_backward", "leaky_relu_backward", "tanh_backward", "sigmoid_backward",
      "hardsigmoid_backward", "hardswish_backward", "hardtanh_backward", "hardshrink_backward",
      "softshrink_backward", "logit_backward"});
  // clang-format on
  pointwise(rules, {"_prelu_kernel_backward"}, {.expands = true});
  rules.handle(Kind::kRule, with_shared_slope(1),
               {"silu_backward", "mish_backward", "softplus_backward"});
  rules.handle(Kind::kRule, with_shared_slope(5), {"elu_backward"});
  // oneDNN's kernel does not broadcast.
  rules.handle(Kind::kRule, with_shared_slope(1, {.expands = true}), {"gelu_backward"});
  rules.handle(Kind::kRule, along_halved_dim(1), {"glu_backward", "glu_jvp"});
  rules.handle(Kind::kRule, along_halved_dim(2), {"glu_backward_jvp"});
  rules.composite({"rrelu_with_noise_backward"});
}

}  // namespace batchrules
