#include "batchrules/backward/recurrence.h"

#include "batchrules/forward/linear.h"
#include "batchrules/forward/recurrence.h"

namespace batchrules {
namespace {

// The forward operator's tensors, then a Trace whose first three members are gradients.
struct Arguments {
  static constexpr size_t kTensors = Recurrence::kTensors + 6;

  explicit Arguments(std::span<const IValue> values)
      : layer(Recurrence::read(values, values.subspan(kTensors))),
        wanted(values[kTensors + 2].toInt()) {
    const auto at = [&](size_t index) {
      return adapter::from_value<Tensor>(values[Recurrence::kTensors + index]);
    };
    trace = {at(0), at(1), at(2), at(3), at(4), at(5)};
  }

  Recurrence layer;
  Trace trace;
  Mask wanted;
};

struct Gradients : kernels::TraceGradients {
  Tensor projected;  // Of each step's state, if it is a projection.
};

Gradients by_steps(const Recurrence& r, const Trace& t) {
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
Tensors finish(const Arguments& a, const Gradients& found, Product multiply) {
  const auto outer = [&](const Tensor& grad, const Tensor& input) {
    return multiply(as_rows(grad).transpose(1, 2), as_rows(input), {});
  };
  const Recurrence& r = a.layer;
  Tensors grads(Recurrence::kTensors);
  if (has(a.wanted, 0))
    grads[0] = multiply(as_rows(found.input_side), r.w_ih, {})
                   .unflatten_symint(1, r.x.sym_sizes().slice(1, 2));
  if (has(a.wanted, 1)) grads[1] = found.first_h;
  if (has(a.wanted, 2)) grads[2] = found.first_c;
  if (has(a.wanted, 3)) grads[3] = outer(found.input_side, r.x);
  if (has(a.wanted, 4)) grads[4] = outer(found.state_side, a.trace.previous);
  if (has(a.wanted, 5)) grads[5] = as_rows(found.input_side).sum(1);
  if (has(a.wanted, 6))
    grads[6] = has(a.wanted, 5) && r.cell != Cell::kGru ? grads[5].clone()
                                                        : as_rows(found.state_side).sum(1);
  if (has(a.wanted, 7))
    grads[7] = outer(found.projected, a.trace.gates.chunk(4, 3)[3] * a.trace.inner.tanh());
  return grads;
}

Tensors portable(std::span<const IValue> values) {
  const Arguments a(values);
  return finish(a, by_steps(a.layer, a.trace), portable_product);
}

// The saved trace is a constant to autograd, so it is computed again from the inputs.
Tensors primitive(std::span<const IValue> values) {
  Arguments a(values);
  const Trace again = a.layer.trace();
  a.trace = {a.trace.y, a.trace.last_h, a.trace.last_c, again.gates, again.previous, again.inner};
  return finish(a, by_steps(a.layer, a.trace), portable_product);
}

Tensors kernel(std::span<const IValue> values) {
  const Arguments a(values);
  const Recurrence& r = a.layer;
  if (!r.suits_kernel()) return {};
  return finish(a, {kernels::recur_backward(a.trace, r.c, r.w_hh, r.cell, r.reverse), {}},
                fastest_product);
}

const std::string kArguments =
    c10::str(Recurrence::kSchema,
             ", Tensor? grad_y, Tensor? grad_h, Tensor? grad_c, Tensor gates, Tensor previous, "
             "Tensor? inner, int cell, bool reverse, int wanted");

const Fused fused({.name = "recurrence_backward",
                   .arguments = kArguments.c_str(),
                   .outputs = Recurrence::kTensors,
                   .kernel = kernel,
                   .portable = portable,
                   .primitive = primitive});

}  // namespace

Tensors recurrence_derivative(const Saved& saved) {
  Stack arguments(saved.inputs.begin(), saved.inputs.end());
  arguments.insert(arguments.end(), saved.grads.begin(), saved.grads.end());
  arguments.insert(arguments.end(), saved.outputs.begin() + 3, saved.outputs.end());
  arguments.insert(arguments.end(), {saved.options[0], saved.options[1], saved.needs});
  constexpr int64_t kP = Rows::kParameter;
  const Rows rows{{1, 0, 0, kP, kP, kP, kP, kP, 1, 0, 0, 1, 1, 1}, {1, 0, 0, kP, kP, kP, kP, kP}};
  return saved.call_pooled(0b11111000, fused, rows, std::move(arguments));
}

}  // namespace batchrules
