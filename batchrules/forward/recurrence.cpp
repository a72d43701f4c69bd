#include "batchrules/forward/recurrence.h"

#include "batchrules/backward/recurrence.h"
#include "batchrules/forward/linear.h"

namespace batchrules {
namespace {

// What the input adds to the gates, for all steps in one product.
Tensor input_side(const Recurrence& r, Product multiply) {
  return multiply(as_rows(r.x), r.w_ih.transpose(1, 2), r.b_ih)
      .unflatten_symint(1, r.x.sym_sizes().slice(1, 2));
}

Tensors outputs(const Trace& t) { return {t.y, t.last_h, t.last_c, t.gates, t.previous, t.inner}; }

Recurrence read(std::span<const IValue> values) {
  return Recurrence::read(values, values.subspan(Recurrence::kTensors));
}

Tensors portable(std::span<const IValue> values) { return outputs(read(values).trace()); }

Tensors kernel(std::span<const IValue> values) {
  const Recurrence r = read(values);
  if (!r.suits_kernel()) return {};
  const Tensor gates =
      expand_lanes(input_side(r, fastest_product), count_lanes(r.tensors())).contiguous();
  return outputs(kernels::recur(gates, r.h, r.c, r.w_hh, r.b_hh, r.cell, r.reverse));
}

const std::string kArguments = c10::str(Recurrence::kSchema, ", int cell, bool reverse");

const Fused fused({.name = "recurrence",
                   .arguments = kArguments.c_str(),
                   .outputs = 6,
                   .differentiable = 3,
                   .kernel = kernel,
                   .portable = portable,
                   .derivative = recurrence_derivative,
                   .keeps_outputs = 0b111000});

}  // namespace

Recurrence Recurrence::read(std::span<const IValue> tensors, std::span<const IValue> options) {
  const auto at = [&](size_t index) { return adapter::from_value<Tensor>(tensors[index]); };
  return {at(0),
          at(1),
          at(2),
          at(3),
          at(4),
          at(5),
          at(6),
          at(7),
          static_cast<Cell>(options[0].toInt()),
          options[1].toBool()};
}

Tensors Recurrence::run() const {
  return fused(x, h, c, w_ih, w_hh, b_ih, b_hh, w_hr, static_cast<int64_t>(cell), reverse);
}

Trace Recurrence::trace() const {
  const SymInt lanes = count_lanes(tensors());
  Tensors inputs = input_side(*this, portable_product).unbind(1), ys, gates, previous, inner;
  if (reverse) std::reverse(inputs.begin(), inputs.end());
  const Tensor weight = w_hh.transpose(1, 2);
  Tensor state = expand_lanes(h, lanes), memory = c;
  for (const auto& input : inputs) {
    previous.push_back(state);
    const Tensor added = portable_product(state, weight, b_hh);
    if (cell == Cell::kLstm) {
      const Tensors sums = (input + added).chunk(4, 2);
      const Tensors g{sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()};
      memory = inner.emplace_back(at::addcmul(g[1] * memory, g[0], g[2]));
      state = g[3] * memory.tanh();
      if (w_hr.defined()) state = portable_product(state, w_hr.transpose(1, 2), {});
      gates.push_back(at::cat(g, 2));
    } else if (cell == Cell::kGru) {
      const Tensors a = input.chunk(3, 2), b = added.chunk(3, 2);
      const Tensor reset = (a[0] + b[0]).sigmoid(), update = (a[1] + b[1]).sigmoid();
      const Tensor fresh = at::addcmul(a[2], reset, inner.emplace_back(b[2])).tanh();
      state = at::addcmul(fresh, update, state - fresh);
      gates.push_back(at::cat({reset, update, fresh}, 2));
    } else {
      state =
          gates.emplace_back(cell == Cell::kTanh ? (input + added).tanh() : (input + added).relu());
    }
    ys.push_back(state);
  }
  return {stack_steps(ys, reverse),
          state,
          memory,
          stack_steps(gates, reverse),
          stack_steps(previous, reverse),
          stack_steps(inner, reverse)};
}

Tensor stack_steps(Tensors steps, bool reversed) {
  if (reversed) std::reverse(steps.begin(), steps.end());
  return steps.empty() ? Tensor() : at::stack(steps, 1);
}

}  // namespace batchrules
