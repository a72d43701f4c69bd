// Operators of our own: a fused CPU kernel, its portable twin, and a derivative.
//
// A caller passes one sample's tensors, at any level of any transform. The implementations see
// *lanes*: each tensor has one more leading dimension, of size L or, where all lanes share it, 1.
// Every enclosing vmap is folded into L, so all these operators have the same batching rule.
#pragma once

#include "batchrules/core/adapter.h"

namespace batchrules {

class Fused;

// A set of a fused operator's tensor arguments, such as those that need a gradient.
using Mask = int64_t;
constexpr bool has(Mask mask, int index) { return (mask >> index & 1) != 0; }

template <size_t N>
Mask to_mask(const std::array<bool, N>& flags) {
  Mask mask = 0;
  for (size_t i = 0; i < N; ++i) mask |= Mask{flags[i]} << i;
  return mask;
}

// The number of lanes among tensors, some of which may be absent or shared.
SymInt count_lanes(at::TensorList tensors);
// [L or 1, ...] -> [L, ...], as a view.
Tensor expand_lanes(const Tensor& tensor, const SymInt& lanes);
// [1, ...] -> [...]. An absent tensor stays absent.
Tensor one_lane(const Tensor& tensor);

// Which dimension of a sample holds the rows that share the parameters, for each tensor argument
// and each result of an operator. kParameter marks a parameter or its gradient.
struct Rows {
  static constexpr int64_t kParameter = -1;
  static constexpr int64_t kAnyLeading = -2;  // Any number of leading dimensions, even none.
  Dims inputs, outputs;
};

// What a derivative has to work with.
struct Saved {
  Tensors inputs, outputs, grads;   // Undefined where absent, not kept, or zero.
  std::span<const IValue> options;  // The arguments after the tensors.
  Mask needs;
  Mask shared;    // The inputs that are absent or have one lane.
  bool in_lanes;  // Whether the tensors have the lane dimension, as below a vmap.

  template <class T>
  T option(size_t index) const {
    return adapter::from_value<T>(options[index]);
  }
  template <class... Args>
  Tensors call(const Fused& op, const Args&... args) const;
  // The same, but if the lanes share the inputs `parameters` they are passed as more rows of one
  // sample. An ordinary backward pass after a vmap then gets the sums that it wants, with no
  // gradient a lane.
  Tensors call_pooled(Mask parameters, const Fused& op, const Rows& rows, Stack arguments) const;
};

class Fused {
 public:
  // Takes the schema's arguments. A result may have one lane, if it is the same in all.
  using Function = Tensors (*)(std::span<const IValue>);
  template <auto function>
  static Tensors typed(std::span<const IValue> values) {
    return adapter::invoke(function, values);
  }

  struct Definition {
    const char* name;
    const char* arguments;  // As in a schema, tensors first.
    int outputs;
    // The leading outputs. The others are by-products for the derivative, and constants to
    // autograd.
    int differentiable = outputs;
    // On plain, non-empty CPU tensors. It returns nothing where the portable form is better.
    Function kernel = nullptr;
    // In ATen operators, for every device and for tracing.
    Function portable;
    // In operators that can be differentiated in every mode, if the portable form cannot.
    Function primitive = nullptr;
    // A gradient for each input that `needs` one. By default, or if this returns nothing, the
    // primitive form is differentiated.
    Tensors (*derivative)(const Saved&) = nullptr;
    // The inputs that the derivative reads, given those that need a gradient. The default is all.
    Mask (*keeps_inputs)(Mask needs) = nullptr;
    Mask keeps_outputs = 0;
  };

  // For a static object.
  explicit Fused(const Definition& definition);
  static void define_all();

  template <class... Args>
  Tensors operator()(const Args&... args) const {
    return call({IValue(args)...}, false);
  }
  Tensors call(Stack arguments, bool in_lanes) const;

  const Definition& definition() const { return definition_; }
  size_t tensor_count() const { return tensor_count_; }
  // Runs the primitive form, with or without lanes as the last argument says.
  Tensors primitive(std::span<const IValue> arguments) const;

 private:
  Tensors run(Function function, std::span<const IValue> arguments) const;
  Tensors compute(std::span<const IValue> arguments) const;
  void batch(Call& call) const;

  Definition definition_;
  std::optional<c10::OperatorHandle> handle_;
  size_t tensor_count_ = 0;
};

template <class... Args>
Tensors Saved::call(const Fused& op, const Args&... args) const {
  return op.call({IValue(args)...}, in_lanes);
}

}  // namespace batchrules
