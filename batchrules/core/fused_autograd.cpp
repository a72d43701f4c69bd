#include "batchrules/core/fused_autograd.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "batchrules/core/releases.h"
#include "batchrules/core/tangents.h"

namespace batchrules {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;

bool is_defined(const Tensor& tensor) { return tensor.defined(); }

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

// One call of an operator, without its tensors.
struct Invocation {
  Invocation(const Fused& op, const Tensors& inputs, std::span<const IValue> options)
      : op(op), options(options.begin(), options.end()) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      given |= Mask{inputs[i].defined()} << i;
      if (in_lanes()) shared |= Mask{count_lanes(inputs[i]) == 1} << i;
    }
  }

  bool in_lanes() const { return options.back().toBool(); }
  Mask reads(Mask needs) const {
    return op.definition().keeps_inputs ? op.definition().keeps_inputs(needs) : ~Mask{0};
  }

  // `values` are the inputs, the outputs, and then the outputs' gradients.
  Context context(const Tensors& values, Mask needs, std::span<const Outlet> outlets = {}) const {
    const auto outputs = values.begin() + op.tensor_count(),
               seeds = outputs + op.definition().outputs;
    return {op,
            {values.begin(), outputs},
            {outputs, seeds},
            {seeds, values.end()},
            options,
            needs,
            shared,
            in_lanes(),
            outlets,
            given};
  }

  Tensors gradients(const Context& saved) const {
    Tensors results;
    if (std::ranges::any_of(saved.grad_list, is_defined)) {
      if (op.definition().derivative) results = op.definition().derivative(saved);
      if (results.empty()) results = differentiate_primitive(op, saved);
    }
    results.resize(op.tensor_count());
    return results;
  }

  const Fused& op;
  Stack options;
  Mask shared = 0, given = 0;
};

struct FusedBackward final : autograd::Node, Diverting {
  explicit FusedBackward(const Invocation& call) : call(call) {}

  std::string name() const override {
    return c10::str("batchrules::", call.op.definition().name, "_node");
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& variable : kept) variable.reset_data();
  }

  bool can_divert(size_t input) const override {
    return has(call.op.definition().factored, input) &&
           (!call.in_lanes() || has(call.shared, input));
  }

  void divert(size_t input, Outlet outlet) override {
    outlets.resize(call.op.tensor_count());
    // Lanes that share the weight count as more tokens, so both factors must have them all.
    const Outlet of_lanes = [outlet](const Tensor& left, const Tensor& right) {
      const SymInt lanes = count_lanes({left, right});
      outlet(expand_lanes(left, lanes), expand_lanes(right, lanes));
    };
    outlets[input] = call.in_lanes() ? of_lanes : outlet;
  }

  bool saves_by_hooks() const override {
    return std::ranges::any_of(kept, &autograd::SavedVariable::has_hooks);
  }

  std::span<autograd::SavedVariable> saved() override { return kept; }

  std::span<const IValue> options() const override { return call.options; }

  Mask asked_for() const {
    Mask needs = 0;
    for (size_t i = 0; i < num_outputs(); ++i) needs |= Mask{task_should_compute_output(i)} << i;
    return needs;
  }

  // An input that this pass does not read may have been overwritten.
  Tensors unpacked(Mask needs) {
    const Mask reads = call.reads(needs);
    Tensors all;
    for (size_t i = 0; i < kept.size(); ++i) {
      all.push_back(i >= num_outputs() || has(reads, i) ? kept[i].unpack(getptr()) : Tensor());
    }
    return all;
  }

  Tensors apply(Tensors&& grads) override {
    const std::lock_guard lock(mutex_);
    Mask needs = asked_for();
    if (needs == 0 || std::ranges::none_of(grads, is_defined)) return Tensors(num_outputs());
    Tensors all = unpacked(needs);
    int64_t level = 0;
    for (const auto& each : all) level = std::max(level, grad_level(each));
    all.insert(all.end(), grads.begin(), grads.end());

    for (size_t i = 0; i < outlets.size(); ++i) needs &= ~(Mask{outlets[i] != nullptr} << i);
    const auto derive = [&](const Tensors& values) {
      return call.gradients(call.context(values, needs, outlets));
    };
    return in_last_backward(level) ? run_unrecorded(derive, all) : without_old_vmap(derive, all);
  }

  // Compiled autograd finds its graphs by these. A tuple holds a tensor, which the graph keeps.
  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    std::string key = c10::str(name(), " ", asked_for(), " ", call.shared, " ", call.given);
    for (const auto& option : call.options) {
      key += option.isTuple() ? c10::str(" ", IValue::hash(option)) : c10::str(" ", option);
    }
    args.collect(key);
    args.collect(kept, /*is_output=*/true);
  }

  // Puts one call of the derivative into its graph.
  Tensors apply_with_saved(const Tensors& grads, compiled::SwapSavedVariables& saved) override {
    const Mask needs = asked_for();
    saved.before(kept);
    compiled::PackedArgs packed;
    packed.pack(unpacked(needs));
    const auto arguments = std::move(packed).vec();
    const auto derive = [call = call, needs](const Tensors& seeds, const Stack& values) {
      auto all = compiled::PackedArgs(values).unpack<Tensors>();
      all.insert(all.end(), seeds.begin(), seeds.end());
      return needs == 0 ? Tensors(call.op.tensor_count())
                        : call.gradients(call.context(all, needs));
    };
    const auto& python = compiled::getPyCompilerInterface();
    const auto function = python->bind_function(
        saved.get_py_compiler(), c10::str("batchrules_", call.op.definition().name), derive,
        {arguments[0].type()}, /*is_custom_function=*/true,
        /*is_traceable=*/std::ranges::none_of(call.options, &IValue::isTuple));
    const auto metadata =
        compiled::IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>::pack(
            compiled::get_input_metadata(next_edges()));
    Tensors results = python->call_function(saved.get_py_compiler(), "apply_functional", function,
                                            grads, arguments, metadata);
    saved.after(kept);
    return results;
  }

  const Invocation call;
  std::vector<Outlet> outlets;
  std::vector<autograd::SavedVariable> kept;  // Inputs, then outputs.
};

// Runs the operator below autograd, and gives its results a node if they need one.
void run_recorded(const Fused& op, const Tensors& inputs, Call& call) {
  const auto& spec = op.definition();
  Mask needs = 0;
  for (size_t i = 0; i < inputs.size(); ++i)
    needs |= Mask{autograd::compute_requires_grad(inputs[i])} << i;
  NodePtr<FusedBackward> node;
  if (needs != 0) {
    node = make_node<FusedBackward>(Invocation(op, inputs, call.values().subspan(inputs.size())));
    node->set_next_edges(autograd::collect_next_edges(inputs));
    const Mask keeps = node->call.reads(needs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      node->kept.emplace_back(has(keeps, i) ? inputs[i] : Tensor(), /*is_output=*/false);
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

bool moves(const Tensor& input) {
  return autograd::isFwGradDefined(input) && !is_known_zero(input._fw_grad(0));
}

// Forward mode by the operator's own formula. Returns false, with the results in place of the
// arguments, if that has none for these tangents.
bool push_tangents(const Fused& op, const Tensors& inputs, Call& call) {
  const Invocation invocation(op, inputs, call.values().subspan(inputs.size()));
  run_recorded(op, inputs, call);
  Tensors values, tangents;
  for (const auto& input : inputs) {
    values.push_back(autograd::isFwGradDefined(input) ? input._fw_primal(0) : input);
    tangents.push_back(moves(input) ? input._fw_grad(0) : Tensor());
  }
  for (const auto& output : call.values()) values.push_back(adapter::from_value<Tensor>(output));
  Context context = invocation.context(values, 0);
  context.tangent_list = std::move(tangents);
  const Tensors found = op.definition().tangent(context);
  for (size_t i = 0; i < found.size(); ++i) set_tangent(context.output_list[i], found[i]);
  return !found.empty();
}

}  // namespace

void record_fused(const Fused& op, Call& call) {
  Tensors inputs;
  for (const auto& argument : call.values().first(op.tensor_count())) {
    inputs.push_back(adapter::from_value<Tensor>(argument));
  }
  if (std::ranges::none_of(inputs, moves)) return run_recorded(op, inputs, call);
  const Stack arguments(call.values().begin(), call.values().end());
  if (op.definition().tangent && push_tangents(op, inputs, call)) return;
  const Tensors results = op.primitive(arguments);
  call.finish({results.begin(), results.end()});
}

}  // namespace batchrules
