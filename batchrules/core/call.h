// One call of an operator, as a rule finds it on the dispatcher's stack.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "batchrules/core/transforms.h"

namespace batchrules {

using Stack = std::vector<IValue>;

class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack,
       const c10::SafeKernelFunction* replaced);
  Call(const Call&) = delete;
  ~Call();

  // The innermost call that a rule is handling on this thread.
  static Call& current();

  const c10::OperatorHandle& op() const { return op_; }
  const c10::FunctionSchema& schema() const { return op_.schema(); }
  std::string name() const { return c10::toString(op_.operator_name()); }

  // The arguments, until one of the four functions below has put the results in their place.
  std::span<IValue> values() { return {stack_.data() + base_, stack_.size() - base_}; }
  IValue& operator[](size_t index) { return stack_[base_ + index]; }
  bool writes(size_t argument) const;
  void restart(Stack arguments);

  void finish(Stack results);
  // Calls the operator anew on the present arguments.
  void dispatch() { op_.callBoxed(&stack_); }
  // Calls the operator's kernel for `key`, such as its composite definition.
  void dispatch_to(c10::DispatchKey key) { op_.callBoxedForDispatchKey(key, stack_); }
  // Hands the call to what PyTorch would have run without us.
  void stock();
  bool was_deferred() const { return deferred_; }

  // Runs a handler with the `handled` keys excluded, so that its calls go to the levels below.
  void run(c10::function_ref<void(Call&)> handler, c10::DispatchKeySet handled);

  // Runs the operator on one plain sample of zeros. That raises whatever the loop would about
  // shapes, dtypes and options, and else gives results of the loop's shapes and dtypes. It costs
  // one sample's work, so rules keep it for arguments that look irregular. `adjust` replaces
  // those for which zeros will not do.
  Stack probe(c10::function_ref<void(Stack&)> adjust = nullptr);
  // Raises the loop's own error, or `cause` if the loop has none.
  [[noreturn]] void reject(const std::string& cause);

 private:
  const c10::OperatorHandle& op_;
  c10::DispatchKeySet keys_;
  Stack& stack_;
  size_t base_;
  const c10::SafeKernelFunction* replaced_;
  c10::DispatchKeySet handled_;
  bool deferred_ = false;
  Call* outer_;
};

// These visit the defined tensors of a Tensor, Tensor?, Tensor[] or Tensor?[].
bool any_tensor(const IValue& value, c10::function_ref<bool(const Tensor&)> test);
bool any_tensor(std::span<const IValue> values, c10::function_ref<bool(const Tensor&)> test);
IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> change);

}  // namespace batchrules

// Both name the operator. RULE_EXPECT is for shapes, dtypes and options, where the loop's own
// exception, of the loop's type, says it best.
#define RULE_CHECK(condition, ...) \
  TORCH_CHECK(condition, ::batchrules::Call::current().name(), ": ", __VA_ARGS__)
#define RULE_EXPECT(condition, ...)                                                \
  do {                                                                             \
    if (!(condition)) ::batchrules::Call::current().reject(c10::str(__VA_ARGS__)); \
  } while (false)
