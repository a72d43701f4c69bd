#include "batchrules/core/leading.h"

#include "batchrules/core/devices.h"
#include "batchrules/core/pointwise.h"

namespace batchrules {
namespace {

// The most elements that a tensor of one sample's call may have, the results included.
SymInt most_elements(Call& call) {
  const auto sizes = call[0].toTensor().sym_sizes();
  SymInt most = 0;
  for (size_t i = 0; i < call.values().size(); ++i) {
    const auto& name = call.schema().arguments()[i].name();
    if (call[i].isTensor()) {
      most = most.max(call[i].toTensor().sym_numel());
    } else if (name == "input_size" || name == "output_size") {
      const Shape shape = adapter::from_value<Shape>(call[i]);  // It replaces the last sizes.
      const size_t kept = sizes.size() - std::min(sizes.size(), shape.size());
      most = most.max(product(sizes.slice(0, kept)) * product(shape));
    }
  }
  return most;
}

void fold_all(Call& call) {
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

}  // namespace

void fold_into_first(Call& call) {
  RULE_EXPECT(!any_tensor(call.values(), [](const Tensor& tensor) { return tensor.dim() == 0; }),
              "expected tensors with at least one dimension");
  in_batches_of(int32_samples(call[0].toTensor(), most_elements(call)), call, fold_all);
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
