#include "batchrules/core/pointwise.h"

namespace batchrules {
namespace {

Tensor filled(const Tensor& self, const Tensor& mask, const Tensor& value) {
  RULE_EXPECT(value.dim() == 0, "the value must have no dimensions");
  RULE_EXPECT(mask.scalar_type() == at::kBool, "the mask must be boolean");
  return at::where(mask, value.to(self.device(), self.scalar_type()), self);
}

void masked_fill_(const Tensor& self, const Tensor& mask, const Tensor& value) {
  check_writable(Batched::unwrap(self));
  self.copy_(filled(self, mask, value));
}

void fill_(const Tensor& self, const Tensor& value) {
  RULE_EXPECT(value.dim() == 0, "the value must have no dimensions");
  self.copy_(value.clone());  // It may be an element of self.
}

// The addend of _foreach_add is a number, a tensor or a list of tensors.
Tensor add_entry(Call& call, const Tensor& self, size_t entry) {
  const IValue& other = call[1];
  if (other.isScalar()) return self + other.toScalar();
  const Tensor addend = other.isTensor() ? other.toTensor() : other.toTensorList().get(entry);
  RULE_EXPECT(other.isList() || addend.dim() == 0, "the addend must have no dimensions");
  return self.add(addend, call[2].toScalar());
}

// All sums are taken, and so checked, before the first is written.
void foreach_add(Call& call) {
  const Tensors self = call[0].toTensorVector();
  RULE_EXPECT(!self.empty() && (!call[1].isList() || call[1].toListRef().size() == self.size()),
              "the lists must have one length, above 0");
  Tensors sums;
  for (size_t i = 0; i < self.size(); ++i) sums.push_back(add_entry(call, self[i], i));
  if (!call.writes(0)) return call.finish({sums});
  for (size_t i = 0; i < self.size(); ++i) {
    if (is_batched(sums[i])) check_writable(Batched::unwrap(self[i]));
    RULE_EXPECT(sums[i].sym_sizes() == self[i].sym_sizes() &&
                    at::canCast(sums[i].scalar_type(), self[i].scalar_type()),
                "sum ", i, " does not fit its destination");
  }
  for (size_t i = 0; i < self.size(); ++i) self[i].copy_(sums[i]);
  call.finish({});
}

}  // namespace

RULES(rules) {
  // clang-format off
  pointwise(rules, {
      "add.Tensor", "add_.Tensor", "sub.Tensor", "sub_.Tensor", "rsub.Tensor",
      "addcmul", "addcdiv", "lerp.Scalar", "lerp.Tensor", "pow.Tensor_Tensor",
      "remainder.Tensor", "fmod.Tensor", "maximum", "minimum", "fmax", "fmin",
      "atan2", "atan2_", "hypot", "copysign.Tensor", "copysign_.Tensor", "xlogy.Tensor",
      "special_xlog1py", "special_zeta", "logaddexp", "logaddexp2", "igamma", "igammac",
      "nextafter", "heaviside", "complex", "polar", "copy_",
      "clamp", "clamp_",
      "clamp_min", "clamp_min_", "clamp_min.Tensor", "clamp_min_.Tensor",
      "clamp_max", "clamp_max_", "clamp_max.Tensor", "clamp_max_.Tensor",
      "where.self", "masked_fill.Scalar", "masked_fill_.Scalar",
      "eq.Tensor", "ne.Tensor", "lt.Tensor", "le.Tensor", "gt.Tensor", "ge.Tensor",
      "logical_and", "logical_or", "logical_xor", "logical_and_", "logical_or_", "logical_xor_",
      "bitwise_and.Tensor", "bitwise_or.Tensor", "bitwise_xor.Tensor",
      "bitwise_and_.Tensor", "bitwise_or_.Tensor", "bitwise_xor_.Tensor",
      "bitwise_left_shift.Tensor", "bitwise_right_shift.Tensor",
      "bitwise_left_shift_.Tensor", "bitwise_right_shift_.Tensor",
      "__lshift__.Tensor", "__rshift__.Tensor", "__ilshift__.Tensor", "__irshift__.Tensor",
      "gcd", "gcd_", "lcm", "lcm_"});
  pointwise(rules, {
      "mul.Tensor", "mul_.Tensor", "div.Tensor", "div_.Tensor", "div.Tensor_mode",
      "div_.Tensor_mode", "floor_divide"}, {.keeps_scalar_precision = true});
  rules.handle(Kind::kDecomposition, foreach_add, {
      "_foreach_add.List", "_foreach_add.Scalar", "_foreach_add.Tensor",
      "_foreach_add_.List", "_foreach_add_.Scalar", "_foreach_add_.Tensor"});
  // clang-format on
  // In PyTorch 2.13 the derivative fails where only one bound broadcasts the input.
  pointwise(rules, {"clamp.Tensor", "clamp_.Tensor"}, {.expands = true});
  rules.decompose<filled>("masked_fill.Tensor");
  rules.decompose<masked_fill_>("masked_fill_.Tensor");
  rules.decompose<fill_>("fill_.Tensor");
}

}  // namespace batchrules
