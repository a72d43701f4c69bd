#include "batchrules/layers/recurrence.h"

#include "batchrules/layers/linear.h"

namespace batchrules {
namespace {

using Wanted = RecurrenceInputs<bool>;

constexpr const char* kInputs =
    "Tensor x, Tensor h, Tensor? c, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, Tensor? "
    "w_hr";

bool suits_kernel(const Recurrence& r) {
  return kernels::has_fast_product(r.x) && !r.w_hr.defined();
}

// Joins [L, N, *] of each step into [L, T, N, *], in the order of time.
Tensor stack_steps(Tensors steps, bool reversed) {
  if (reversed) std::reverse(steps.begin(), steps.end());
  return steps.empty() ? Tensor() : at::stack(steps, 1);
}

// What the input adds to the gates, for all steps in one product.
Tensor input_side(const Recurrence& r, Product multiply) {
  return multiply(as_rows(r.x), r.w_ih.transpose(1, 2), r.b_ih)
      .unflatten_symint(1, r.x.sym_sizes().slice(1, 2));
}

// For lanes, step by step in ATen operators.
Trace<> trace_of(const Recurrence& r) {
  const SymInt lanes = count_lanes(listed<RecurrenceInputs>(r));
  Tensors inputs = input_side(r, portable_product).unbind(1), ys, gates, previous, inner;
  if (r.reverse) std::reverse(inputs.begin(), inputs.end());
  const Tensor weight = r.w_hh.transpose(1, 2);
  Tensor state = expand_lanes(r.h, lanes), memory = r.c;
  for (const auto& input : inputs) {
    previous.push_back(state);
    const Tensor added = portable_product(state, weight, r.b_hh);
    if (r.cell == Cell::kLstm) {
      const Tensors sums = (input + added).chunk(4, 2);
      const Tensors g{sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()};
      memory = inner.emplace_back(at::addcmul(g[1] * memory, g[0], g[2]));
      state = g[3] * memory.tanh();
      if (r.w_hr.defined()) state = portable_product(state, r.w_hr.transpose(1, 2), {});
      gates.push_back(at::cat(g, 2));
    } else if (r.cell == Cell::kGru) {
      const Tensors a = input.chunk(3, 2), b = added.chunk(3, 2);
      const Tensor reset = (a[0] + b[0]).sigmoid(), update = (a[1] + b[1]).sigmoid();
      const Tensor fresh = at::addcmul(a[2], reset, inner.emplace_back(b[2])).tanh();
      state = at::addcmul(fresh, update, state - fresh);
      gates.push_back(at::cat({reset, update, fresh}, 2));
    } else {
      state = gates.emplace_back(r.cell == Cell::kTanh ? (input + added).tanh()
                                                       : (input + added).relu());
    }
    ys.push_back(state);
  }
  return {stack_steps(ys, r.reverse),
          state,
          memory,
          stack_steps(gates, r.reverse),
          stack_steps(previous, r.reverse),
          stack_steps(inner, r.reverse)};
}

Trace<> portable(const RecurrenceInputs<>& inputs, int64_t cell, bool reverse) {
  return trace_of({inputs, Cell(cell), reverse});
}

Tensors kernel(const RecurrenceInputs<>& inputs, int64_t cell, bool reverse) {
  const Recurrence r{inputs, Cell(cell), reverse};
  if (!suits_kernel(r)) return {};
  const Tensor gates =
      expand_lanes(input_side(r, fastest_product), count_lanes(listed(inputs))).contiguous();
  return listed(kernels::recur(gates, r.h, r.c, r.w_hh, r.b_hh, r.cell, r.reverse));
}

struct Gradients : kernels::TraceGradients {
  Tensor projected;  // Of each step's state, if it is a projection.
};

// From here on, a trace's y, last_h and last_c hold their gradients.
Gradients by_steps(const Recurrence& r, const Trace<>& t) {
  const SymInt lanes = count_lanes({r.c, r.w_hh, r.w_hr, t.y, t.last_h, t.last_c, t.gates});
  const auto or_zeros = [&](const Tensor& grad, const Tensor& like) {
    return expand_lanes(grad.defined() || !like.defined()
                            ? grad
                            : at::zeros_symint(like.sym_sizes(), like.options()),
                        lanes);
  };
  Tensor h = or_zeros(t.last_h, r.h.narrow(0, 0, 1)),
         c = r.c.defined() ? or_zeros(t.last_c, r.c.narrow(0, 0, 1)) : r.c;
  Tensors input_side, state_side, projected;
  const int64_t steps = t.gates.sym_size(1).guard_int(__FILE__, __LINE__);
  for (int64_t step = steps - 1; step >= 0; --step) {
    const int64_t time = r.reverse ? steps - 1 - step : step;
    const Tensors g = t.gates.select(1, time).chunk(simd::gate_count(r.cell), 2);
    if (t.y.defined()) h = h + t.y.select(1, time);
    if (r.cell == Cell::kGru) {
      const Tensor fresh = at::tanh_backward(h * (1 - g[1]), g[2]);
      const Tensor reset = at::sigmoid_backward(fresh * t.inner.select(1, time), g[0]);
      const Tensor update = at::sigmoid_backward(h * (t.previous.select(1, time) - g[2]), g[1]);
      input_side.push_back(at::cat({reset, update, fresh}, 2));
      state_side.push_back(at::cat({reset, update, fresh * g[0]}, 2));
      h = at::addcmul(portable_product(state_side.back(), r.w_hh, {}), h, g[1]);
      continue;
    }
    if (r.cell == Cell::kLstm) {
      if (r.w_hr.defined()) h = portable_product(projected.emplace_back(h), r.w_hr, {});
      const Tensor squashed = t.inner.select(1, time).tanh();
      const Tensor before = step == 0 ? r.c : t.inner.select(1, r.reverse ? time + 1 : time - 1);
      c = c + at::tanh_backward(h * g[3], squashed);
      input_side.push_back(
          at::cat({at::sigmoid_backward(c * g[2], g[0]), at::sigmoid_backward(c * before, g[1]),
                   at::tanh_backward(c * g[0], g[2]), at::sigmoid_backward(h * squashed, g[3])},
                  2));
      c = c * g[1];
    } else {
      input_side.push_back(r.cell == Cell::kTanh ? at::tanh_backward(h, g[0])
                                                 : at::threshold_backward(h, g[0], 0));
    }
    h = portable_product(input_side.back(), r.w_hh, {});
  }
  const Tensor gates = stack_steps(input_side, !r.reverse);
  return {{gates, state_side.empty() ? gates : stack_steps(state_side, !r.reverse), h, c},
          stack_steps(projected, !r.reverse)};
}

// Each weight's gradient is one product over all steps.
RecurrenceInputs<> finish(const Recurrence& r, const Trace<>& trace, Wanted wanted,
                          const Gradients& found, Product multiply) {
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
  if (wanted.w_hr)
    grads.w_hr = outer(found.projected, trace.gates.chunk(4, 3)[3] * trace.inner.tanh());
  return grads;
}

RecurrenceInputs<> portable_backward(const RecurrenceInputs<>& inputs, const Trace<>& trace,
                                     int64_t cell, bool reverse, Wanted wanted) {
  const Recurrence r{inputs, Cell(cell), reverse};
  return finish(r, trace, wanted, by_steps(r, trace), portable_product);
}

// The saved trace is a constant to autograd, so it is computed again from the inputs.
RecurrenceInputs<> primitive_backward(const RecurrenceInputs<>& inputs, const Trace<>& trace,
                                      int64_t cell, bool reverse, Wanted wanted) {
  const Recurrence r{inputs, Cell(cell), reverse};
  const Trace<> again = trace_of(r);
  return portable_backward(
      inputs, {trace.y, trace.last_h, trace.last_c, again.gates, again.previous, again.inner}, cell,
      reverse, wanted);
}

Tensors kernel_backward(const RecurrenceInputs<>& inputs, const Trace<>& trace, int64_t cell,
                        bool reverse, Wanted wanted) {
  const Recurrence r{inputs, Cell(cell), reverse};
  if (!suits_kernel(r)) return {};
  return listed(finish(r, trace, wanted,
                       {kernels::recur_backward(trace, r.c, r.w_hh, r.cell, r.reverse), {}},
                       fastest_product));
}

const std::string kBackwardArguments =
    c10::str(kInputs,
             ", Tensor? grad_y, Tensor? grad_h, Tensor? grad_c, Tensor gates, Tensor previous, "
             "Tensor? inner, int cell, bool reverse, int wanted");

const Fused backward({.name = "recurrence_backward",
                      .arguments = kBackwardArguments.c_str(),
                      .outputs = kFields<RecurrenceInputs>,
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
  static const Rows rows{Rows::of(kInputRows, kTraceRows), Rows::of(kInputRows)};
  const auto &grads = saved.grads, &kept = saved.outputs;
  const Trace<> trace{grads.y, grads.last_h, grads.last_c, kept.gates, kept.previous, kept.inner};
  return saved.call_pooled(backward, rows, saved.inputs, trace, saved.option<int64_t>("cell"),
                           saved.option<bool>("reverse"), saved.needs);
}

const std::string kArguments = c10::str(kInputs, ", int cell, bool reverse");

const Fused forward({.name = "recurrence",
                     .arguments = kArguments.c_str(),
                     .outputs = kFields<Trace>,
                     .differentiable = 3,
                     .kernel = Fused::typed<kernel>,
                     .portable = Fused::typed<portable>,
                     .derivative = Fused::derived<derivative>,
                     .keeps_outputs = mask_of(Trace<bool>{
                         .gates = true, .previous = true, .inner = true})});

}  // namespace

Trace<> Recurrence::run() const {
  const RecurrenceInputs<>& inputs = *this;
  return named<Trace>(forward(inputs, static_cast<int64_t>(cell), reverse));
}

}  // namespace batchrules
