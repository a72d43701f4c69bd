#include "batchrules/core/tangents.h"

#include <torch/csrc/autograd/variable.h>

#include "batchrules/core/transforms.h"

namespace batchrules {
namespace {

bool is_shared(const Tensor& tangent, const Tensor& tensor) {
  return (batch_levels(tensor) & ~batch_levels(tangent)) != 0;
}

Tensor spread(const Tensor& tangent, const Tensor& tensor) {
  return tangent + tensor.detach().new_zeros_symint(tensor.sym_sizes());
}

void drop_tangent(const Tensor& tensor) {
  const auto& tangents = torch::autograd::impl::get_autograd_meta(tensor)->fw_grad_;
  if (tangents && tangents->contains(/*level=*/0)) tangents->reset(/*level=*/0);
}

}  // namespace

bool is_known_zero(const Tensor& tensor) { return innermost_value(tensor)._is_zerotensor(); }

void set_tangent(const Tensor& tensor, Tensor tangent) {
  if (!tensor.defined() || !tangent.defined()) return;
  tangent = cast(tangent, tensor.scalar_type());
  if (tangent.sym_sizes() != tensor.sym_sizes() || is_shared(tangent, tensor))
    tangent = spread(tangent, tensor);
  tensor._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
}

bool writes_self(const c10::OperatorHandle& op) {
  const auto& schema = op.schema();
  return schema.name().starts_with("aten::") && schema.name().ends_with('_') &&
         schema.is_mutable() && schema.is_mutable({c10::SchemaArgType::input, 0}) &&
         schema.arguments()[0].type()->kind() == c10::TypeKind::TensorType &&
         !op.hasTag(at::Tag::inplace_view);
}

void unshare_tangent(const Tensor& self) {
  if (!innermost_is(Transform::kJvp) || self.is_view()) return;
  const Tensor tangent = self._fw_grad(0);
  if (!tangent.defined() || !(is_shared(tangent, self) || is_known_zero(tangent))) return;
  // The tangents of self's views are views of this one, and would miss a write to a copy. Views
  // share a version counter.
  if (tangent.use_count() > 2 || !tangent.unsafeGetTensorImpl()->version_counter().unique()) return;
  const Tensor own = spread(tangent, self);
  drop_tangent(self);
  set_tangent(self, own);
}

bool convolves(const c10::OperatorHandle& op) {
  const auto& schema = op.schema();
  return schema.name().starts_with("aten::conv") && !schema.is_mutable() &&
         schema.returns().size() == 1 && schema.argumentIndexWithName("bias");
}

void unshare_new_tangent(const Tensor& result) {
  if (!innermost_is(Transform::kJvp)) return;
  // The result for one image is a view. It takes its tangent anew from its base.
  const Tensor base = result.is_view() ? Tensor(result._base()) : result;
  const Tensor tangent = base._fw_grad(0);
  if (!tangent.defined() || !is_shared(tangent, base)) return;
  drop_tangent(result);
  drop_tangent(base);
  set_tangent(base, tangent);
}

}  // namespace batchrules
