// rrelu writes its slopes into a buffer shaped like the input. A shared input has no room there for
// each sample's own, so the operator is caught before the buffer is made.
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

struct Options {
  double lower, upper;
  bool training;
  std::optional<at::Generator> generator;
};

// The last four arguments of every form.
Options options_of(Call& call) {
  const auto last = call.values().last(4);
  return {last[0].toScalar().toDouble(), last[1].toScalar().toDouble(), last[2].toBool(),
          last[3].toOptional<at::Generator>()};
}

// A random slope where the input is not positive, and 1 elsewhere.
Tensor draw_slopes(const Tensor& self, const Options& options) {
  const auto wide = self.options().dtype(at::promote_types(self.scalar_type(), at::kFloat));
  const Tensor unit = at::rand_symint(self.sym_sizes(), options.generator, wide);
  const Tensor slopes = unit * (options.upper - options.lower) + options.lower;
  return at::where(self <= 0, cast(slopes, self.scalar_type()), 1);
}

// `noise` is the buffer, where the caller has given one.
Tensor apply(Call& call, Tensor self, const Tensor& noise) {
  const Options options = options_of(call);
  RULE_EXPECT(self.is_floating_point(), "the input must be floating");
  if (!options.training) {
    const double slope = (options.lower + options.upper) / 2;
    return call.writes(0) ? at::leaky_relu_(self, slope) : at::leaky_relu(self, slope);
  }
  const Tensor slopes = draw_slopes(self, options);
  RULE_CHECK(!call.writes(0) || (batch_levels(slopes) & ~batch_levels(self)) == 0,
             "vmap: each sample draws its own slopes, but all share the tensor to be written");
  if (noise.defined()) noise.copy_(slopes);
  return call.writes(0) ? self.mul_(slopes) : self * slopes;
}

void rrelu(Call& call) {
  if (count_transforms(Transform::kVmap) == 0) return call.stock();
  const Options options = options_of(call);
  RULE_EXPECT(options.lower <= options.upper, "the lower bound is above the upper");
  call.finish({apply(call, call[0].toTensor(), {})});
}

void rrelu_with_noise(Call& call) {
  if (count_transforms(Transform::kVmap) == 0) return call.stock();
  const Tensor &self = call[0].toTensor(), &noise = call[1].toTensor();
  RULE_EXPECT(!options_of(call).training || noise.sym_sizes() == self.sym_sizes(),
              "the noise must have the input's shape");
  call.finish({apply(call, self, noise)});
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRewrite, rrelu, {"rrelu", "rrelu_"});
  rules.handle(Kind::kRewrite, rrelu_with_noise, {"rrelu_with_noise", "rrelu_with_noise_"});
}

}  // namespace batchrules
