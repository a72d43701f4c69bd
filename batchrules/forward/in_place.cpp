// In-place forms of operators whose out-of-place form has a rule.
#include "batchrules/forward/in_place.h"

#include "batchrules/core/leading.h"
#include "batchrules/core/pointwise.h"

namespace batchrules {
namespace {

// Computes the result out of place and copies it back.
void by_copy(Call& call) {
  const Tensor self = call[0].toTensor();
  check_writable(Batched::unwrap(self));
  // A derivative may keep the old values.
  const Tensor result = out_of_place(call, at::GradMode::is_enabled() ? self.clone() : self);
  RULE_EXPECT(result.sym_sizes() == self.sym_sizes() &&
                  at::canCast(result.scalar_type(), self.scalar_type()),
              "the result does not fit its destination");
  call.finish({self.copy_(result)});
}

}  // namespace

Tensor out_of_place(Call& call, const Tensor& self) {
  auto name = call.op().operator_name();
  name.name.pop_back();
  if (name.name == "aten::transpose") name.overload_name = "int";
  Stack arguments(call.values().begin(), call.values().end());
  arguments[0] = self;
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str())
      .callBoxed(arguments);
  return arguments[0].toTensor();
}

RULES(rules) {
  rules.handle(Kind::kDecomposition, by_copy,
               {"addmm_", "addmv_", "addr_", "addbmm_", "baddbmm_", "masked_scatter_", "renorm_"});
  rules.handle(Kind::kRule, Stacked{2}, {"tril_", "triu_"});
  pointwise(rules, {"addcmul_",
                    "addcdiv_",
                    "lerp_.Scalar",
                    "lerp_.Tensor",
                    "pow_.Tensor",
                    "div_.Scalar_mode",
                    "floor_divide_.Scalar",
                    "floor_divide_.Tensor",
                    "fmod_.Scalar",
                    "fmod_.Tensor",
                    "remainder_.Scalar",
                    "remainder_.Tensor",
                    "xlogy_.Scalar_Other",
                    "xlogy_.Tensor",
                    "heaviside_",
                    "hypot_",
                    "igamma_",
                    "igammac_",
                    "nextafter_",
                    "polygamma_",
                    "ldexp_",
                    "conj_physical_"});
  pointwise(rules,
            {"eq_.Scalar", "eq_.Tensor", "ne_.Scalar", "ne_.Tensor", "lt_.Scalar", "lt_.Tensor",
             "le_.Scalar", "le_.Tensor", "gt_.Scalar", "gt_.Tensor", "ge_.Scalar", "ge_.Tensor"});
  rules.composite({"clip_",
                   "clip_.Tensor",
                   "square_",
                   "negative_",
                   "fix_",
                   "subtract.Scalar",
                   "subtract_.Scalar",
                   "subtract_.Tensor",
                   "divide_.Scalar",
                   "float_power_.Scalar",
                   "float_power_.Tensor",
                   "greater_.Scalar",
                   "greater_.Tensor",
                   "greater_equal_.Scalar",
                   "greater_equal_.Tensor",
                   "less_.Scalar",
                   "less_.Tensor",
                   "less_equal_.Scalar",
                   "less_equal_.Tensor",
                   "not_equal_.Scalar",
                   "not_equal_.Tensor",
                   "fill_diagonal_"});
}

}  // namespace batchrules
