#include "batchrules/layers/recurrence.h"

#include "batchrules/layers/linear.h"
#include "batchrules/layers/recurrence_steps.h"

namespace batchrules {

// The backward operator's last results, if it is asked for them: the left factors of the gradients
// of the three weights.
template <class T = Tensor>
struct LeftFactors {
  T w_ih{}, w_hh{}, w_hr{};
};

namespace {

using Wanted = RecurrenceInputs<bool>;

constexpr const char* kInputs =
    "Tensor x, Tensor h, Tensor? c, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, Tensor? "
    "w_hr";

bool suits_kernel(const Recurrence& r) {
  return kernels::recurrence_pays(r.x, r.w_hh) && !r.w_hr.defined();
}

template <bool fused>
Trace<> by_steps(const RecurrenceInputs<>& inputs, int64_t cell, bool reverse) {
  return run_steps({inputs, Cell(cell), reverse}, fused);
}

Tensors kernel(const RecurrenceInputs<>& inputs, int64_t cell, bool reverse) {
  const Recurrence r{inputs, Cell(cell), reverse};
  if (!suits_kernel(r)) return {};
  // What the input adds to the gates, for all steps in one product.
  const Tensor added = fastest_product(as_rows(r.x), r.w_ih.transpose(1, 2), r.b_ih)
                           .unflatten_symint(1, r.x.sym_sizes().slice(1, 2));
  const Tensor gates = expand_lanes(added, count_lanes(listed(inputs))).contiguous();
  return listed(kernels::recur(gates, r.h, r.c, r.w_hh, r.b_hh, r.cell, r.reverse));
}

// An LSTM's output before its projection.
Tensor unprojected(const Trace<>& trace) {
  return trace.gates.chunk(4, -1)[3] * trace.inner.tanh();
}

// Each weight's gradient is one product over all steps. From here on, a trace's y, last_h and
// last_c hold their gradients.
Tensors finish(const Recurrence& r, const Trace<>& trace, Wanted wanted, bool factors,
               const StepGradients& found, Product multiply) {
  const auto outer = [&](const Tensor& grad, const Tensor& input) {
    return multiply(as_rows(grad).transpose(1, 2), as_rows(input), {});
  };
  RecurrenceInputs<> grads;
  if (wanted.x)
    grads.x = multiply(as_rows(found.input_side), r.w_ih, {})
                  .unflatten_symint(1, r.x.sym_sizes().slice(1, 2));
  if (wanted.h) grads.h = found.first_h;
  if (wanted.c) grads.c = found.first_c;
  if (wanted.w_ih) grads.w_ih = outer(found.input_side, r.x);
  if (wanted.w_hh) grads.w_hh = outer(found.state_side, trace.previous);
  if (wanted.b_ih) grads.b_ih = as_rows(found.input_side).sum(1);
  if (wanted.b_hh)
    grads.b_hh =
        wanted.b_ih && r.cell != Cell::kGru ? grads.b_ih.clone() : as_rows(found.state_side).sum(1);
  if (wanted.w_hr) grads.w_hr = outer(found.projected, unprojected(trace));
  Tensors results = listed(grads);
  const LeftFactors<> left{found.input_side, found.state_side, found.projected};
  for (const auto& each : fields(left)) results.push_back(factors ? each : Tensor());
  return results;
}

Tensors portable_backward(const RecurrenceInputs<>& inputs, const Trace<>& trace, int64_t cell,
                          bool reverse, Wanted wanted, bool factors) {
  const Recurrence r{inputs, Cell(cell), reverse};
  return finish(r, trace, wanted, factors, pull_back_steps(r, trace, true, wanted.h),
                portable_product);
}

// The saved trace is a constant to autograd, so it is computed again from the inputs.
Tensors primitive_backward(const RecurrenceInputs<>& inputs, const Trace<>& trace, int64_t cell,
                           bool reverse, Wanted wanted, bool factors) {
  const Recurrence r{inputs, Cell(cell), reverse};
  Trace<> again = run_steps(r, false);
  std::tie(again.y, again.last_h, again.last_c) = std::tie(trace.y, trace.last_h, trace.last_c);
  return finish(r, again, wanted, factors, pull_back_steps(r, again, false, wanted.h),
                portable_product);
}

Tensors kernel_backward(const RecurrenceInputs<>& inputs, const Trace<>& trace, int64_t cell,
                        bool reverse, Wanted wanted, bool factors) {
  const Recurrence r{inputs, Cell(cell), reverse};
  if (!suits_kernel(r)) return {};
  return finish(r, trace, wanted, factors,
                {kernels::recur_backward(trace, r.c, r.w_hh, r.cell, r.reverse), {}},
                fastest_product);
}

const std::string kBackwardArguments =
    c10::str(kInputs,
             ", Tensor? grad_y, Tensor? grad_h, Tensor? grad_c, Tensor gates, Tensor previous, "
             "Tensor? inner, int cell, bool reverse, int wanted, bool factors");

const Fused backward({.name = "recurrence_backward",
                      .arguments = kBackwardArguments.c_str(),
                      .outputs = kFields<RecurrenceInputs> + kFields<LeftFactors>,
                      .kernel = Fused::typed<kernel_backward>,
                      .portable = Fused::typed<portable_backward>,
                      .primitive = Fused::typed<primitive_backward>});

Tensors derivative(const Saved<RecurrenceInputs, Trace>& saved) {
  constexpr int64_t kSequence = 1, kState = 0, kParameter = Rows::kParameter;
  constexpr RecurrenceInputs<int64_t> kInputRows{.x = kSequence,
                                                 .h = kState,
                                                 .c = kState,
                                                 .w_ih = kParameter,
                                                 .w_hh = kParameter,
                                                 .b_ih = kParameter,
                                                 .b_hh = kParameter,
                                                 .w_hr = kParameter};
  constexpr Trace<int64_t> kTraceRows{.y = kSequence,
                                      .last_h = kState,
                                      .last_c = kState,
                                      .gates = kSequence,
                                      .previous = kSequence,
                                      .inner = kSequence};
  static const Rows rows{
      Rows::of(kInputRows, kTraceRows),
      Rows::of(kInputRows, LeftFactors<int64_t>{kSequence, kSequence, kSequence})};
  const auto &grads = saved.grads, &kept = saved.outputs;
  const Trace<> trace{grads.y, grads.last_h, grads.last_c, kept.gates, kept.previous, kept.inner};
  const auto& outlets = saved.outlets;
  const bool factors = outlets.w_ih || outlets.w_hh || outlets.w_hr;
  const Tensors results =
      saved.call_pooled(backward, rows, saved.inputs, trace, saved.option<int64_t>("cell"),
                        saved.option<bool>("reverse"), saved.needs, factors);
  const auto left =
      named<LeftFactors>({results.begin() + kFields<RecurrenceInputs>, results.end()});
  if (outlets.w_ih) outlets.w_ih(left.w_ih, saved.inputs.x);
  if (outlets.w_hh) outlets.w_hh(left.w_hh, kept.previous);
  if (outlets.w_hr) outlets.w_hr(left.w_hr, unprojected(kept));
  return results;
}

const std::string kArguments = c10::str(kInputs, ", int cell, bool reverse");

const Fused forward({.name = "recurrence",
                     .arguments = kArguments.c_str(),
                     .outputs = kFields<Trace>,
                     .differentiable = 3,
                     .kernel = Fused::typed<kernel>,
                     .portable = Fused::typed<by_steps<true>>,
                     .primitive = Fused::typed<by_steps<false>>,
                     .derivative = Fused::derived<derivative>,
                     .keeps_outputs = mask_of(Trace<bool>{
                         .gates = true, .previous = true, .inner = true}),
                     .factored = mask_of(Wanted{.w_ih = true, .w_hh = true, .w_hr = true})});

}  // namespace

Trace<> Recurrence::run() const {
  // The node keeps all its inputs. PyTorch's steps keep x or a state only for its weight's
  // gradient, and may keep a contiguous copy. The others may be overwritten.
  RecurrenceInputs<> inputs = *this;
  const uint64_t levels = recording_levels(listed(inputs));
  for (auto [input, weight] :
       {std::pair(&inputs.x, w_ih), std::pair(&inputs.h, w_hh), std::pair(&inputs.c, w_hh)}) {
    if (levels != 0 && input->defined() &&
        (levels != recording_levels(weight) || !input->is_contiguous())) {
      *input = input->clone(at::MemoryFormat::Contiguous);
    }
  }
  return named<Trace>(forward(inputs, static_cast<int64_t>(cell), reverse));
}

}  // namespace batchrules
