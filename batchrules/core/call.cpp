#include "batchrules/core/call.h"

namespace batchrules {
namespace {

thread_local Call* innermost_call = nullptr;

bool is_defined_tensor(const IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

bool holds_tensors(const IValue& value) {
  return value.isList() && (value.isTensorList() || value.isOptionalTensorList());
}

}  // namespace

Call::Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack,
           const c10::SafeKernelFunction* replaced)
    : op_(op),
      keys_(keys),
      stack_(stack),
      base_(stack.size() - op.schema().arguments().size()),
      replaced_(replaced),
      outer_(std::exchange(innermost_call, this)) {}

Call::~Call() { innermost_call = outer_; }

Call& Call::current() {
  TORCH_INTERNAL_ASSERT(innermost_call, "no rule is running");
  return *innermost_call;
}

bool Call::writes(size_t argument) const {
  const auto* alias = schema().arguments()[argument].alias_info();
  return alias && alias->isWrite();
}

void Call::restart(Stack arguments) {
  stack_.resize(base_);
  for (auto& argument : arguments) stack_.push_back(std::move(argument));
}

void Call::finish(Stack results) {
  TORCH_INTERNAL_ASSERT(results.size() == schema().returns().size(), name());
  restart(std::move(results));
}

void Call::stock() {
  deferred_ = true;
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = keys.excluded_ - handled_;
  const c10::impl::ForceDispatchKeyGuard as_called(keys);
  if (replaced_) return replaced_->callBoxed(op_, keys_, &stack_);
  op_.redispatchBoxed(keys_.remove(keys_.highestPriorityTypeId()), &stack_);
}

void Call::run(c10::function_ref<void(Call&)> handler, c10::DispatchKeySet handled) {
  const c10::impl::ExcludeDispatchKeyGuard guard(handled);
  handled_ = handled;
  handler(*this);
}

Stack Call::probe(c10::function_ref<void(Stack&)> adjust) {
  Stack sample;
  without_transforms([&] {
    for (const auto& argument : values()) {
      sample.push_back(map_tensors(argument, [](const Tensor& tensor) {
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
        return at::zeros_symint(tensor.sym_sizes(), tensor.options());
      }));
    }
    if (adjust) adjust(sample);
    try {
      op_.callBoxed(&sample);
    } catch (c10::Error& error) {
      error.add_context("(raised by " + name() + " for one sample)");
      throw;
    }
  });
  return sample;
}

void Call::reject(const std::string& cause) {
  probe();
  TORCH_CHECK(false, name(), ": ", cause);
}

bool any_tensor(const IValue& value, c10::function_ref<bool(const Tensor&)> test) {
  if (is_defined_tensor(value)) return test(value.toTensor());
  if (!holds_tensors(value)) return false;
  const auto list = value.toListRef();
  return any_tensor(std::span(list.data(), list.size()), test);
}

bool any_tensor(std::span<const IValue> values, c10::function_ref<bool(const Tensor&)> test) {
  for (const auto& value : values) {
    if (any_tensor(value, test)) return true;
  }
  return false;
}

IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> change) {
  if (is_defined_tensor(value)) return change(value.toTensor());
  if (!holds_tensors(value)) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

}  // namespace batchrules
