// Operators of our own: a fused CPU kernel, its portable twin, and a derivative.
//
// A caller passes one sample's tensors, at any level of any transform. The implementations see
// *lanes*: each tensor has one more leading dimension, of size L or, where all lanes share it, 1.
// Every enclosing vmap is folded into L, so all these operators have the same batching rule.
#pragma once

#include "batchrules/core/adapter.h"

namespace batchrules {

class Fused;

// The number of lanes among tensors, some of which may be absent or shared.
SymInt count_lanes(at::TensorList tensors);
// [L or 1, ...] -> [L, ...], as a view.
Tensor expand_lanes(const Tensor& tensor, const SymInt& lanes);
// [1, ...] -> [...]. An absent tensor stays absent.
Tensor one_lane(const Tensor& tensor);

// The sum of those that are present.
Tensor sum_of(const Tensor& a, const Tensor& b);

// Which dimension of a sample holds the rows that share the parameters, for each tensor argument
// and each result of an operator. kParameter marks a parameter or its gradient.
struct Rows {
  static constexpr int64_t kParameter = -1;
  static constexpr int64_t kAnyLeading = -2;  // Any number of leading dimensions, even none.

  template <class... Records>
  static Dims of(const Records&... records) {
    Dims dims;
    (dims.insert(dims.end(), fields(records).begin(), fields(records).end()), ...);
    return dims;
  }

  Dims inputs, outputs;
};

// The records of an operator with one tensor argument, and with one result.
template <class T = Tensor>
struct Input {
  T x{};
};
template <class T = Tensor>
struct Output {
  T y{};
};

// Takes the gradient left^T right of a matrix [P, D] as its two factors, [*, P] and [*, D].
using Outlet = std::function<void(const Tensor& left, const Tensor& right)>;

// What a derivative has to work with, by position. Layers see it as Saved.
struct Context {
  // By its name in the schema.
  template <class T>
  T option(const char* name) const {
    return adapter::Parameter<T>::read(options.subspan(option_index(name)));
  }
  template <class... Args>
  Tensors call(const Fused& op, const Args&... args) const;
  // The same, but if the lanes share the parameters they are passed as more rows of one sample. An
  // ordinary backward pass after a vmap then gets the sums that it wants, with no gradient a lane.
  // The first results of `op` are the gradients of the inputs.
  template <class... Args>
  Tensors call_pooled(const Fused& op, const Rows& rows, const Args&... args) const {
    return pooled(op, rows, adapter::to_stack(args...), shares_parameters(rows.outputs));
  }
  size_t option_index(const char* name) const;
  // Whether the lanes share each input that is marked as a parameter.
  bool shares_parameters(const Dims& marks) const;
  Tensors pooled(const Fused& op, const Rows& rows, Stack arguments, bool pools) const;

  const Fused& forward;
  Tensors input_list, output_list, grad_list;
  std::span<const IValue> options;  // The arguments after the tensors.
  Mask needs_mask;
  Mask shared;    // The inputs that are absent or have one lane.
  bool in_lanes;  // Whether the tensors have the lane dimension, as below a vmap.
  std::span<const Outlet> outlet_list = {};
  Mask given = 0;  // The inputs that are present, kept or not.
  Tensors tangent_list = {};
};

// For a tangent formula. PyTorch's keep only tensors of their own for a backward pass through the
// tangent, so x and its tangent may be overwritten.
inline Tensor kept_apart(const Tensor& tensor, const Context& saved) {
  const bool kept =
      (recording_levels(saved.input_list) | recording_levels(saved.tangent_list)) != 0;
  return kept && tensor.defined() ? tensor.clone() : tensor;
}

template <template <class> class Inputs, template <class> class Outputs = Output>
struct Saved : Context {
  Saved(const Context& context) : Context(context) {}

  // Undefined where absent, not kept, or zero.
  const Inputs<Tensor> inputs = named<Inputs>(input_list);
  const Outputs<Tensor> outputs = named<Outputs>(output_list), grads = named<Outputs>(grad_list);
  const Inputs<Tensor> tangents = named<Inputs>(tangent_list);  // In forward mode.
  const Inputs<bool> needs = members<Inputs>(needs_mask);
  // An input with an outlet needs no gradient: its factors go there instead.
  const Inputs<Outlet> outlets = make_record<Inputs>(
      [&](size_t i) { return i < outlet_list.size() ? outlet_list[i] : nullptr; });
};

class Fused {
 public:
  // Takes the schema's arguments. A result may have one lane, if it is the same in all.
  using Function = Tensors (*)(std::span<const IValue>);

  // These three adapt a layer's functions, which take and give records.
  template <auto function>
  static Tensors typed(std::span<const IValue> values) {
    return as_list(adapter::invoke(function, values));
  }
  template <auto function>
  static Tensors derived(const Context& context) {
    return as_list(function(context));
  }
  template <auto function>
  static Mask kept(Mask needs) {
    const IValue argument = needs;
    return mask_of(adapter::invoke(function, {&argument, 1}));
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
    Tensors (*derivative)(const Context&) = nullptr;
    // The tangent of each differentiable output, or none where it is zero. By default, or if this
    // returns nothing, the primitive form runs in forward mode.
    Tensors (*tangent)(const Context&) = nullptr;
    // The inputs that the derivative reads, given those that need a gradient. The default is all.
    Mask (*keeps_inputs)(Mask needs) = nullptr;
    Mask keeps_outputs = 0;
    // The inputs that may be given an outlet. Their factors have a row for each of the first
    // output.
    Mask factored = 0;
  };

  // For a static object.
  explicit Fused(const Definition& definition);
  static void define_all();

  template <class... Args>
  Tensors operator()(const Args&... args) const {
    return call(adapter::to_stack(args...), false);
  }
  Tensors call(Stack arguments, bool in_lanes) const;

  const Definition& definition() const { return definition_; }
  const c10::FunctionSchema& schema() const { return handle_->schema(); }
  size_t tensor_count() const { return tensor_count_; }
  // Runs the primitive form, with or without lanes as the last argument says.
  Tensors primitive(std::span<const IValue> arguments) const;

 private:
  static Tensors as_list(Tensors results) { return results; }
  template <template <class> class Record>
    requires is_record<Record<Tensor>>
  static Tensors as_list(const Record<Tensor>& results) {
    return listed(results);
  }

  Tensors run(Function function, std::span<const IValue> arguments) const;
  Tensors compute(std::span<const IValue> arguments) const;
  void batch(Call& call) const;

  Definition definition_;
  std::optional<c10::OperatorHandle> handle_;
  size_t tensor_count_ = 0;
};

template <class... Args>
Tensors Context::call(const Fused& op, const Args&... args) const {
  return op.call(adapter::to_stack(args...), in_lanes);
}

}  // namespace batchrules
