#include "batchrules/core/transforms.h"

#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/functorch/TensorWrapper.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>

// After functorch's headers, whose own calls it would make ambiguous.
#include <ATen/LegacyBatchedTensorImpl.h>

#include "batchrules/core/batched.h"
#include "batchrules/core/releases.h"

namespace batchrules {
namespace {

namespace ft = at::functorch;
using c10::DispatchKey;

ft::Interpreter& innermost() {
  const auto& stack = ft::getDynamicLayerStack();
  TORCH_INTERNAL_ASSERT(!stack.empty(), "no transform is running");
  // The stack is this thread's own; functorch just has no mutable accessor.
  return const_cast<ft::Interpreter&>(stack.back().interpreter());
}

ft::VmapInterpreterMeta& innermost_vmap() {
  return std::get<ft::VmapInterpreterMeta>(const_cast<ft::InterpreterMeta&>(innermost().meta()));
}

bool matches(const ft::DynamicLayer& layer, Transform kind) {
  constexpr ft::TransformType kTypes[] = {ft::TransformType::Vmap, ft::TransformType::Grad,
                                          ft::TransformType::Jvp, ft::TransformType::Functionalize};
  return layer.key() == kTypes[static_cast<int>(kind)];
}

// Between its front and back keys a level keeps the caller's dispatch keys, for the next level.
bool inside_a_level() {
  return current_level() > 0 &&
         c10::impl::tls_is_dispatch_key_excluded(DispatchKey::FuncTorchDynamicLayerFrontMode) &&
         !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::FuncTorchDynamicLayerBackMode);
}

void replace_saved_keys(c10::impl::LocalDispatchKeySet keys) {
  innermost().clearSavedLocalDispatchKeySet();
  innermost().saveLocalDispatchKeySet(keys);
}

Tensor unwrap_grad(const Tensor& tensor, int64_t level) {
  return grad_level(tensor) == level ? ft::maybeGetTensorWrapper(tensor)->value() : tensor;
}

// One wrapper down, or an undefined tensor at the bottom.
Tensor unwrap_once(const Tensor& tensor) {
  if (const auto* batched = ft::maybeGetBatchedImpl(tensor)) return batched->value();
  if (const auto* wrapper = ft::maybeGetTensorWrapper(tensor)) return wrapper->value();
  return {};
}

// Whether the running pass started from one number, as that of torch.func.grad does.
bool starts_from_a_scalar() {
  namespace autograd = torch::autograd;
  thread_local int pass = -1;
  thread_local bool scalar = false;
  if (pass == autograd::get_current_graph_task_id()) return scalar;
  pass = autograd::get_current_graph_task_id();
  scalar = false;
  // The root is the one node of the plan to which no edge leads, other than the inputs' own.
  for (const auto& [node, plan] : *autograd::get_current_graph_task_exec_info()) {
    if (plan.captures_ || autograd::get_current_graph_task_nodes_in_graph()->contains(node))
      continue;
    scalar = node->num_inputs() > 0 && node->input_metadata(0).shape_as_dim_vector().empty();
  }
  return scalar;
}

// Adds the scalars outside the forward graph that these tensors come from. A seed is among them.
void add_scalar_sources(const Tensors& tensors, torch::autograd::edge_list& edges) {
  namespace autograd = torch::autograd;
  std::unordered_set<autograd::Node*> seen;
  autograd::edge_list open = autograd::collect_next_edges(tensors);
  while (!open.empty()) {
    const autograd::Edge edge = std::move(open.back());
    open.pop_back();
    auto* node = edge.function.get();
    if (!node || autograd::get_current_graph_task_nodes_in_graph()->contains(node) ||
        !seen.insert(node).second)
      continue;
    if (node->input_metadata(edge.input_nr).shape_as_dim_vector().empty()) edges.push_back(edge);
    open.insert(open.end(), node->next_edges().begin(), node->next_edges().end());
  }
}

// Whoever differentiates an unrecorded gradient after all gets an error and not a silent zero. The
// engine skips nodes that lead to nothing it wants, so this one leads to the whole forward graph,
// and to the seed.
NodePtr<> refusal_of_this_pass(const Tensors& inputs) {
  namespace autograd = torch::autograd;
  thread_local int pass = -1;
  thread_local WeakNodePtr made{NodePtr<>()};
  if (auto node = made.lock(); node && pass == autograd::get_current_graph_task_id()) return node;

  autograd::edge_list edges;
  add_scalar_sources(inputs, edges);
  for (auto* node : *autograd::get_current_graph_task_nodes_in_graph())
    edges.emplace_back(node->getptr(), 0);
  const NodePtr<> node = make_node<autograd::Error>(
      "batchrules: this gradient was taken with retain_graph=False, so it cannot be differentiated "
      "again inside the same transform. Pass retain_graph=True along with create_graph=True.",
      std::move(edges));
  pass = autograd::get_current_graph_task_id();
  made = WeakNodePtr(node);
  return node;
}

}  // namespace

int64_t current_level() { return static_cast<int64_t>(ft::getDynamicLayerStack().size()); }

int64_t count_transforms(Transform kind) {
  const auto& stack = ft::getDynamicLayerStack();
  return std::count_if(stack.begin(), stack.end(), [&](auto& at) { return matches(at, kind); });
}

bool innermost_is(Transform kind) {
  const auto& stack = ft::getDynamicLayerStack();
  return !stack.empty() && matches(stack.back(), kind);
}

SymInt batch_size() { return innermost_vmap().batchSize_; }

Randomness randomness() {
  const auto type = innermost_vmap().randomness_;
  if (type == ft::RandomnessType::Same) return Randomness::kSame;
  return type == ft::RandomnessType::Different ? Randomness::kDifferent : Randomness::kError;
}

bool any_vmap_shares_randomness() {
  const auto& stack = ft::getDynamicLayerStack();
  return std::any_of(stack.begin(), stack.end(), [](const auto& layer) {
    return matches(layer, Transform::kVmap) && layer.randomness() == ft::RandomnessType::Same;
  });
}

bool is_batched(const Tensor& tensor) {
  return tensor.defined() && ft::isBatchedAtLevel(tensor, current_level());
}

std::tuple<Tensor, std::optional<int64_t>> unwrap_batched(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return ft::unwrapTensorAtLevel(tensor, current_level());
}

Tensor wrap_batched(const Tensor& value, std::optional<int64_t> batch_dim) {
  return value.defined() ? ft::makeBatched(value, batch_dim, current_level()) : value;
}

void rebind(const Tensor& logical, Tensor value) {
  auto* batched = ft::maybeGetBatchedImpl(logical);
  TORCH_INTERNAL_ASSERT(batched);
  const_cast<Tensor&>(batched->value()) = std::move(value);  // It has no setter.
  batched->unsafe_set_bdim(0);
  batched->refreshTensorMetadata();
}

uint64_t batch_levels(const Tensor& tensor) {
  uint64_t levels = 0;
  for (Tensor at = tensor; at.defined(); at = unwrap_once(at)) {
    if (const auto* batched = ft::maybeGetBatchedImpl(at)) levels |= 1ULL << batched->level();
  }
  return levels;
}

uint64_t recording_levels(at::TensorList tensors) {
  uint64_t levels = 0;
  for (const auto& tensor : tensors) {
    for (Tensor at = tensor; at.defined(); at = unwrap_once(at)) {
      if (at.requires_grad()) levels |= 1ULL << grad_level(at);
    }
  }
  return at::GradMode::is_enabled() ? levels : 0;
}

bool is_constant(const Tensor& tensor) {
  for (Tensor at = tensor; at.defined(); at = unwrap_once(at)) {
    if (at._fw_grad(0).defined()) return false;
  }
  return (batch_levels(tensor) | recording_levels(tensor)) == 0;
}

Tensor innermost_value(const Tensor& tensor) {
  const Tensor below = tensor.defined() ? unwrap_once(tensor) : Tensor();
  return below.defined() ? innermost_value(below) : tensor;
}

Dims levels_by_dim(const Tensor& tensor) {
  Dims levels(tensor.dim(), 0);
  for (Tensor at = tensor; at.defined(); at = unwrap_once(at)) {
    if (const auto* batched = ft::maybeGetBatchedImpl(at)) {
      levels.insert(levels.begin() + batched->bdim(), batched->level());
    }
  }
  return levels;
}

void without_transforms(Action action) {
  const bool inside = inside_a_level();
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKeySet(
      {DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode,
       DispatchKey::FuncTorchVmapMode}));
  // A level excludes this key until its back key, and dispatch modes of older releases need it.
  auto keys = c10::impl::tls_local_dispatch_key_set();
  if (inside) keys.excluded_ = keys.excluded_.remove(DispatchKey::PythonTLSSnapshot);
  const c10::impl::ForceDispatchKeyGuard with_snapshot(keys);
  action();
}

void with_batch_size(const SymInt& size, Action action) {
  const SymInt before = std::exchange(innermost_vmap().batchSize_, size);
  const auto restore = c10::make_scope_exit([&] { innermost_vmap().batchSize_ = before; });
  action();
}

void without_autocast_below(Action action) {
  if (!inside_a_level()) return action();
  const auto before = innermost().getSavedLocalDispatchKeySet();
  auto keys = before;
  keys.excluded_ = keys.excluded_ | c10::autocast_dispatch_keyset;
  replace_saved_keys(keys);
  const auto restore = c10::make_scope_exit([&] { replace_saved_keys(before); });
  action();
}

void as_user_code(Action action) {
  if (!inside_a_level()) return action();
  const auto keys = innermost().getSavedLocalDispatchKeySet();
  innermost().clearSavedLocalDispatchKeySet();
  const auto restore = c10::make_scope_exit([&] { innermost().saveLocalDispatchKeySet(keys); });
  const c10::impl::ForceDispatchKeyGuard guard(keys);
  action();
}

Tensors pull_back(TensorFunction function, const Tensors& inputs, const std::vector<bool>& wanted,
                  const Tensors& cotangents) {
  const bool recording = at::GradMode::is_enabled();
  const int64_t level =
      ft::initAndPushDynamicLayer(ft::TransformType::Grad, std::nullopt, std::nullopt, recording);
  const auto pop = c10::make_scope_exit([] { ft::popDynamicLayerAndDeleteMetadata(); });
  const at::AutoGradMode record(true);

  Tensors arguments = inputs, leaves;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!wanted[i] || !inputs[i].defined()) continue;
    arguments[i] = ft::makeTensorWrapper(ft::unwrapIfDead(inputs[i]), level);
    arguments[i].set_requires_grad(true);
    leaves.push_back(arguments[i]);
  }
  Tensors roots, seeds;
  const Tensors outputs = function(arguments);
  for (size_t i = 0; i < cotangents.size(); ++i) {
    if (!cotangents[i].defined() || !outputs[i].defined() || !outputs[i].requires_grad()) continue;
    roots.push_back(outputs[i]);
    seeds.push_back(cotangents[i]);
  }
  Tensors found(leaves.size()), grads(inputs.size());
  if (!roots.empty()) found = torch::autograd::grad(roots, leaves, seeds, false, recording, true);
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (!wanted[i] || !inputs[i].defined()) continue;
    const Tensor& grad = found[next++];
    grads[i] = unwrap_grad(grad.defined() ? grad : at::zeros_like(arguments[i]), level);
  }
  return grads;
}

Tensors without_old_vmap(TensorFunction function, const Tensors& inputs) {
  // Its outermost level, if there are several, is the first of a tensor's batch dims.
  std::optional<int64_t> old_level, size;
  for (const auto& input : inputs) {
    const auto* old = input.defined() ? at::maybeGetBatchedImpl(input) : nullptr;
    if (!old || (old_level && *old_level <= old->bdims()[0].level())) continue;
    old_level = old->bdims()[0].level();
    size = old->value().size(old->bdims()[0].dim());
  }
  if (!old_level) return function(inputs);

  Tensors values = inputs;
  std::vector<std::optional<int64_t>> dims(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto* old = inputs[i].defined() ? at::maybeGetBatchedImpl(inputs[i]) : nullptr;
    if (!old || old->bdims()[0].level() != old_level) continue;
    values[i] = at::_remove_batch_dim(inputs[i], *old_level, *size, 0);
    dims[i] = 0;
  }
  const auto mapped = [&](Tensors tensors) {
    ft::initAndPushDynamicLayer(ft::TransformType::Vmap, SymInt(*size), ft::RandomnessType::Error);
    const auto pop = c10::make_scope_exit([] { ft::popDynamicLayerAndDeleteMetadata(); });
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = wrap_batched(tensors[i], dims[i]);
    tensors = function(tensors);
    for (auto& tensor : tensors) tensor = Batched::unwrap(tensor).expanded();
    return tensors;
  };
  Tensors results = without_old_vmap(mapped, values);
  for (auto& result : results) {
    if (result.defined()) result = at::addBatchDim(result, *old_level, 0);
  }
  return results;
}

int64_t grad_level(const Tensor& tensor) {
  const auto* wrapper = tensor.defined() ? ft::maybeGetTensorWrapper(tensor) : nullptr;
  return wrapper ? wrapper->level().value_or(0) : 0;
}

// torch.func.grad asks for the graph of a scalar's gradient, and frees the forward one. With that
// freed, a later pass at this level can hardly get through a network anyway.
bool in_last_backward(int64_t level) {
  return level == current_level() && innermost_is(Transform::kGrad) && at::GradMode::is_enabled() &&
         torch::autograd::get_current_graph_task_id() != -1 &&
         !torch::autograd::get_current_graph_task_keep_graph() && starts_from_a_scalar();
}

Tensors run_unrecorded(TensorFunction function, const Tensors& inputs) {
  const int64_t level = current_level();
  Tensors values;
  for (const auto& input : inputs) {
    values.push_back(input.defined() ? unwrap_grad(ft::unwrapIfDead(input), level) : input);
  }
  {
    const at::AutoGradMode mode(
        std::get<ft::GradInterpreterMeta>(innermost().meta()).prevGradMode_);
    auto layer = ft::popDynamicLayer();
    const auto push = c10::make_scope_exit([&] { ft::pushDynamicLayer(std::move(layer)); });
    values = function(values);
  }
  const auto refusal = refusal_of_this_pass(inputs);
  for (auto& value : values) {
    if (!value.defined()) continue;
    value = ft::makeTensorWrapper(value, innermost());
    torch::autograd::set_history(value, refusal);
  }
  return values;
}

}  // namespace batchrules
