#include "batchrules/core/leading.h"

#include "batchrules/core/pointwise.h"

namespace batchrules {

void fold_into_first(Call& call) {
  RULE_EXPECT(!any_tensor(call.values(), [](const Tensor& tensor) { return tensor.dim() == 0; }),
              "expected tensors with at least one dimension");
  for (size_t i = 0; i < call.values().size(); ++i) {
    const auto& name = call.schema().arguments()[i].name();
    if (name == "size" || name == "input_size") {
      Shape shape = adapter::from_value<Shape>(call[i]);
      if (!shape.empty()) shape[0] *= batch_size();
      call[i] = c10::SymIntArrayRef(shape);
    } else {
      call[i] = map_tensors(call[i], [&](const Tensor& each) {
        const Tensor folded = Batched::unwrap(each).folded();
        return name == "indices" ? folded.contiguous() : folded;  // Kernels ignore their strides.
      });
    }
  }
  call.dispatch();
  for (auto& result : call.values()) result = Batched::unfolded(result.toTensor()).wrap();
}

void Stacked::operator()(Call& call) const {
  const IValue self = call[0];
  RULE_EXPECT(self.toTensor().dim() >= rank, "expected at least ", rank, " dimensions");
  if (call.writes(0)) check_writable(Batched::unwrap(self.toTensor()));
  for (auto& value : call.values()) {
    value = map_tensors(value, [](const Tensor& t) { return Batched::unwrap(t).expanded(); });
  }
  dispatch_batch_first(call, self);
}

Stacks::Stacks(const Tensors& matrices) {
  for (const auto& matrix : matrices) {
    RULE_EXPECT(matrix.dim() >= 2, "expected matrices, or stacks of them");
    leading_ = at::infer_size_symint(leading_, matrix.sym_sizes().slice(0, matrix.dim() - 2));
  }
}

Tensor Stacks::spread(const Tensor& logical, int64_t own) const {
  const Shape shape = concat(concat({batch_size()}, leading_), Shape(own, -1));
  return Batched::unwrap(logical).aligned(std::ssize(shape) - 1).expand_symint(shape);
}

void dispatch_batch_first(Call& call, const IValue& self) {
  call.dispatch();
  if (call.writes(0)) return call.finish({self});
  for (auto& result : call.values()) result = wrap_batched(result.toTensor(), 0);
}

}  // namespace batchrules
