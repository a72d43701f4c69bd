// Operators that turn a tensor into a Python value. A bare vmap refuses them. per_sample_grad
// answers if all samples agree, and otherwise splits the batch.
#include <bit>

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// Whether the answer may differ between the samples of per_sample_grad.
bool branches() {
  return mode_on(Mode::kBranchOnValues) &&
         any_tensor(Call::current().values(), [](const Tensor& t) { return batch_levels(t) != 0; });
}

std::optional<Scalar> item(const Tensor& self) {
  if (!branches() || self.sym_numel() != 1) return std::nullopt;
  // Defined in Python. It returns only if all the values are equal.
  static const auto agree =
      c10::Dispatcher::singleton().findSchemaOrThrow("batchrules::_agree", "");
  const int64_t level = std::bit_width(batch_levels(self)) - 1;
  Scalar value;
  without_transforms([&] {
    const auto values = innermost_value(self).reshape(-1);  // [B]
    Stack arguments{values, level};
    agree.callBoxed(arguments);
    value = values[0].item();
  });
  return value;
}

// These three reduce to a truth value first, so that they split a batch in two at most.
std::optional<bool> is_nonzero(const Tensor& self) {
  if (!branches() || self.sym_numel() != 1) return std::nullopt;
  return cast(self, at::kBool).item().toBool();
}

std::optional<bool> equal(const Tensor& self, const Tensor& other) {
  if (!branches()) return std::nullopt;
  return self.sym_sizes() == other.sym_sizes() && self.eq(other).all().item().toBool();
}

std::optional<bool> allclose(const Tensor& self, const Tensor& other, double rtol, double atol,
                             bool equal_nan) {
  if (!branches()) return std::nullopt;
  return at::isclose(self, other, rtol, atol, equal_nan).all().item().toBool();
}

}  // namespace

RULES(rules) {
  rules.rewrite<item>("item", "_local_scalar_dense");
  // PyTorch's own decompositions ask from inside the vmap level.
  rules.decompose<item>("item", "_local_scalar_dense");
  rules.rewrite<is_nonzero>("is_nonzero");
  rules.rewrite<equal>("equal");
  rules.rewrite<allclose>("allclose");
}

}  // namespace batchrules
