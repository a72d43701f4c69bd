#include "batchrules/core/fused_autograd.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "batchrules/core/releases.h"

namespace batchrules {
namespace {

namespace autograd = torch::autograd;

Tensors differentiate_primitive(const Fused& op, const Context& saved) {
  std::vector<bool> wanted;
  for (size_t i = 0; i < saved.input_list.size(); ++i) wanted.push_back(has(saved.needs_mask, i));
  const auto forward = [&](const Tensors& inputs) {
    Stack arguments(inputs.begin(), inputs.end());
    arguments.insert(arguments.end(), saved.options.begin(), saved.options.end());
    return op.primitive(arguments);
  };
  return pull_back(forward, saved.input_list, wanted, saved.grad_list);
}

struct FusedBackward final : autograd::Node {
  FusedBackward(const Fused& op, std::span<const IValue> options)
      : op(op), options(options.begin(), options.end()) {}

  std::string name() const override {
    return c10::str("batchrules::", op.definition().name, "_node");
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& variable : kept) variable.reset_data();
  }

  Tensors apply(Tensors&& grads) override {
    const std::lock_guard lock(mutex_);
    const auto& spec = op.definition();
    const size_t count = op.tensor_count();
    Mask needs = 0;
    for (size_t i = 0; i < count; ++i) needs |= Mask{task_should_compute_output(i)} << i;
    const auto defined = [](const Tensor& tensor) { return tensor.defined(); };
    if (needs == 0 || std::none_of(grads.begin(), grads.end(), defined)) return Tensors(count);

    Tensors all;  // Inputs, outputs, then the outputs' gradients.
    int64_t level = 0;
    for (const auto& variable : kept) {
      all.push_back(variable.unpack(getptr()));
      level = std::max(level, grad_level(all.back()));
    }
    all.insert(all.end(), grads.begin(), grads.end());
    const auto derive = [&](const Tensors& values) {
      const auto outputs = values.begin() + count, seeds = outputs + spec.outputs;
      const Context saved{op,
                          {values.begin(), outputs},
                          {outputs, seeds},
                          {seeds, values.end()},
                          options,
                          needs,
                          shared,
                          options.back().toBool()};
      Tensors results = spec.derivative ? spec.derivative(saved) : Tensors();
      if (results.empty()) results = differentiate_primitive(op, saved);
      results.resize(count);
      return results;
    };
    return in_last_backward(level) ? run_unrecorded(derive, all) : derive(all);
  }

  const Fused& op;
  const Stack options;
  Mask shared = 0;
  std::vector<autograd::SavedVariable> kept;  // Inputs, then outputs.
};

}  // namespace

void record_fused(const Fused& op, Call& call) {
  const auto& spec = op.definition();
  Tensors inputs;
  Mask needs = 0;
  bool has_tangent = false;
  for (const auto& argument : call.values().first(op.tensor_count())) {
    const Tensor& input = inputs.emplace_back(adapter::from_value<Tensor>(argument));
    needs |= Mask{autograd::compute_requires_grad(input)} << (inputs.size() - 1);
    has_tangent |= autograd::isFwGradDefined(input);
  }
  if (has_tangent) {
    const Tensors results = op.primitive(call.values());
    return call.finish({results.begin(), results.end()});
  }

  NodePtr<FusedBackward> node;
  if (needs != 0) {
    node = make_node<FusedBackward>(op, call.values().subspan(op.tensor_count()));
    node->set_next_edges(autograd::collect_next_edges(inputs));
    const Mask keeps = spec.keeps_inputs ? spec.keeps_inputs(needs) : ~Mask{0};
    for (size_t i = 0; i < inputs.size(); ++i) {
      node->kept.emplace_back(has(keeps, i) ? inputs[i] : Tensor(), /*is_output=*/false);
      if (node->options.back().toBool()) node->shared |= Mask{count_lanes(inputs[i]) == 1} << i;
    }
  }
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    call.dispatch();
  }
  if (!node) return;
  for (int i = 0; i < spec.differentiable; ++i) {
    autograd::set_history(adapter::from_value<Tensor>(call[i]), node);
  }
  for (int i = 0; i < spec.outputs; ++i) {
    const Tensor output = has(spec.keeps_outputs, i) ? call[i].toTensor() : Tensor();
    node->kept.emplace_back(output, /*is_output=*/i < spec.differentiable);
  }
}

}  // namespace batchrules
