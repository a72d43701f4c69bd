// Operators that turn a tensor into a Python value. A bare vmap refuses them. The model runner and
// split_by_value answer if all samples agree, and otherwise split the batch.
#include <torch/library.h>

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// Whether the answer may differ between samples that can be split.
bool branches() {
  return mode_on(Mode::kBranchOnValues) &&
         any_tensor(Call::current().values(), [](const Tensor& t) { return batch_levels(t) != 0; });
}

// The value that all samples have, as a plain tensor.
Tensor agreed(const Tensor& self) {
  // Defined in Python. It returns only if the samples agree.
  static const auto agree =
      c10::Dispatcher::singleton().findSchemaOrThrow("batchrules::_agree", "");
  const Dims levels = levels_by_dim(self);
  Tensor value = innermost_value(self);
  without_transforms([&] {
    Stack arguments{value, levels};
    if (batch_levels(self) != 0) agree.callBoxed(arguments);
    for (int64_t dim = value.dim() - 1; dim >= 0; --dim) {
      if (levels[dim] != 0) value = value.select(dim, 0);
    }
  });
  return value;
}

std::optional<Scalar> item(const Tensor& self) {
  if (!branches() || self.sym_numel() != 1) return std::nullopt;
  const Tensor value = agreed(self);
  Scalar number;
  without_transforms([&] { number = value.item(); });
  return number;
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

// For tolist(), which does not pass through the dispatcher.
TORCH_LIBRARY_FRAGMENT(batchrules, library) {
  library.def("_agreed(Tensor self) -> Tensor");
  library.impl("_agreed", c10::DispatchKey::FuncTorchDynamicLayerFrontMode, agreed);
}

RULES(rules) {
  rules.rewrite<item>("item", "_local_scalar_dense");
  // PyTorch's own decompositions ask from inside the vmap level.
  rules.decompose<item>("item", "_local_scalar_dense");
  rules.rewrite<is_nonzero>("is_nonzero");
  rules.rewrite<equal>("equal");
  rules.rewrite<allclose>("allclose");
}

}  // namespace batchrules
