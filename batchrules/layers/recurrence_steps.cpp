#include "batchrules/layers/recurrence_steps.h"

#include "batchrules/core/devices.h"
#include "batchrules/layers/linear.h"

namespace batchrules {
namespace {

// Within a step the lanes are more rows: its tensors are [L * N, *].
class Steps {
 public:
  Steps(const Recurrence& r, SymInt lanes, bool backward)
      : rows_{std::move(lanes), r.x.sym_size(2)}, descending_(r.reverse != backward) {}

  // [L or 1, N, *] -> [L * N, *], and back. An absent tensor stays absent.
  Tensor rows(const Tensor& lanes) const {
    return lanes.defined() ? expand_lanes(lanes, rows_[0]).flatten(0, 1) : lanes;
  }
  Tensor lanes(const Tensor& rows) const {
    return rows.defined() ? rows.unflatten_symint(0, rows_) : rows;
  }

  // A sequence's steps, in the order in which they are taken. `dense` makes each contiguous.
  Tensors split(const Tensor& sequence, bool dense = false) const {
    const Tensor all = expand_lanes(sequence, rows_[0]).transpose(0, 1);
    Tensors steps = (dense ? all.contiguous() : all).flatten(1, 2).unbind();
    if (descending_) std::reverse(steps.begin(), steps.end());
    return steps;
  }
  // The inverse. What only the steps will read again stays in their order in memory.
  Tensor join(Tensors steps, bool for_steps = false) const {
    if (steps.empty()) return {};
    if (descending_) std::reverse(steps.begin(), steps.end());
    if (for_steps) return at::stack(steps).unflatten_symint(1, rows_).transpose(0, 1);
    for (auto& step : steps) step = lanes(step);
    return at::stack(steps, 1);
  }

  // rows x [L or 1, K, M] + addend, which is absent or [L * N, M].
  Tensor times(const Tensor& rows, const Tensor& matrices, const Tensor& addend = {}) const {
    if (matrices.sym_size(0) == 1) {
      const Tensor matrix = one_lane(matrices);
      return addend.defined() ? at::addmm(addend, rows, matrix) : at::mm(rows, matrix);
    }
    const Tensor left = lanes(rows);
    return (addend.defined() ? at::baddbmm(lanes(addend), left, matrices) : at::bmm(left, matrices))
        .flatten(0, 1);
  }

 private:
  Shape rows_;
  bool descending_;
};

bool has_fused_cell(const Recurrence& r) {
  const bool lstm = r.cell == Cell::kLstm;
  return (lstm || r.cell == Cell::kGru) && r.h.sym_numel() != 0 &&
         has_kernel(lstm ? "aten::_thnn_fused_lstm_cell" : "aten::_thnn_fused_gru_cell", r.x);
}

// What the forward steps carry and collect.
struct Forward {
  Forward(const Recurrence& r, bool fused)
      : r(r),
        steps(r, count_lanes(listed<RecurrenceInputs>(r)), false),
        weight(r.w_hh.transpose(1, 2)),
        h(steps.rows(r.h)),
        c(steps.rows(r.c)) {
    // Only a GRU keeps the two sides apart.
    const Tensor bias = r.cell == Cell::kGru ? r.b_ih : sum_of(r.b_ih, r.b_hh);
    const Tensor added = portable_product(as_rows(r.x), r.w_ih.transpose(1, 2), bias);
    inputs = steps.split(added.unflatten_symint(1, r.x.sym_sizes().slice(1, 2)), fused);
  }

  void advance(const Tensor& output) {
    previous.push_back(h);
    h = ys.emplace_back(r.w_hr.defined() ? steps.times(output, r.w_hr.transpose(1, 2)) : output);
  }
  Trace<> trace(const Tensor& gates, const Tensor& inner) const {
    return {steps.join(ys), steps.lanes(h), steps.lanes(c), gates, steps.join(previous), inner};
  }

  const Recurrence& r;
  const Steps steps;
  const Tensor weight;
  Tensor h, c;
  Tensors inputs, ys, previous;
};

Trace<> lstm_steps(Forward& f, bool fused) {
  Tensors gates, candidates, memories;
  // The biases are in the inputs, but the meta kernel of older releases insists on some.
  const Tensor none = fused ? at::zeros_symint({f.weight.sym_size(2)}, f.c.options()) : Tensor();
  for (const auto& input : f.inputs) {
    Tensor output;
    if (fused) {
      std::tie(output, f.c, gates.emplace_back()) =
          at::_thnn_fused_lstm_cell(input, f.steps.times(f.h, f.weight), f.c, none, none);
    } else {
      // One sigmoid over all gates is faster than three strided ones. The third is replaced below.
      const Tensor sums = f.steps.times(f.h, f.weight, input);
      const Tensors g = gates.emplace_back(sums.sigmoid()).chunk(4, 1);
      f.c = at::addcmul(g[1] * f.c, g[0], candidates.emplace_back(sums.chunk(4, 1)[2].tanh()));
      output = g[3] * f.c.tanh();
    }
    memories.push_back(f.c);
    f.advance(output);
  }
  const Tensor all = f.steps.join(gates, true);
  const SymInt width = f.c.sym_size(1);
  if (!fused) all.narrow_symint(3, 2 * width, width).copy_(f.steps.join(candidates, true));
  return f.trace(all, f.steps.join(memories, true));
}

Trace<> gru_steps(Forward& f, bool fused) {
  const SymInt width = f.h.sym_size(1);
  Tensors gates, candidates, inner;
  for (const auto& input : f.inputs) {
    const Tensor added = f.steps.rows(portable_product(f.steps.lanes(f.h), f.weight, f.r.b_hh));
    if (fused) {
      const auto [output, workspace] = at::_thnn_fused_gru_cell(input, added, f.h);
      gates.push_back(workspace.narrow_symint(1, 0, 3 * width));
      inner.push_back(workspace.narrow_symint(1, 4 * width, width));
      f.advance(output);
      continue;
    }
    const Shape sizes{2 * width, width};
    const Tensors a = input.split_with_sizes_symint(sizes, 1),
                  b = added.split_with_sizes_symint(sizes, 1);
    const Tensors g = gates.emplace_back((a[0] + b[0]).sigmoid()).chunk(2, 1);
    const Tensor candidate = at::addcmul(a[1], g[0], inner.emplace_back(b[1])).tanh();
    f.advance(at::lerp(candidates.emplace_back(candidate), f.h, g[1]));
  }
  const Tensor all = f.steps.join(gates, true);
  return f.trace(fused ? all : at::cat({all, f.steps.join(candidates, true)}, 3),
                 f.steps.join(inner, true));
}

Trace<> plain_steps(Forward& f) {
  for (const auto& input : f.inputs) {
    const Tensor sum = f.steps.times(f.h, f.weight, input);
    f.advance(f.r.cell == Cell::kTanh ? sum.tanh() : sum.relu());
  }
  return f.trace(f.steps.join(f.ys, true), {});
}

// What the backward steps carry: the gradients of h and of c.
struct Backward {
  Backward(const Recurrence& r, const Trace<>& t, bool wants_h)
      : r(r),
        t(t),
        steps(r, count_lanes({r.c, r.w_hh, r.w_hr, t.y, t.last_h, t.last_c, t.gates}), true),
        count(t.gates.sym_size(1).guard_int(__FILE__, __LINE__)),
        wants_h(wants_h),
        from_y(t.y.defined() ? steps.split(t.y) : Tensors(count)) {
    const auto or_zeros = [&](const Tensor& grad, const Tensor& like) {
      if (grad.defined() || !like.defined()) return grad;
      return steps.rows(at::zeros_symint(concat({1}, like.sym_sizes().slice(1)), like.options()));
    };
    h = or_zeros(sum_of(steps.rows(t.last_h), from_y[0]), r.h).contiguous();
    c = or_zeros(steps.rows(t.last_c), r.c);
    from_y.emplace_back();  // Nothing comes before the first step.
  }

  // From step `i` to the one before it, whose output has a gradient of its own.
  void retreat(int64_t i, const Tensor& state_side, const Tensor& direct = {}) {
    h = i + 1 == count && !wants_h ? Tensor()
                                   : steps.times(state_side, r.w_hh, sum_of(direct, from_y[i + 1]));
  }

  const Recurrence& r;
  const Trace<>& t;
  const Steps steps;
  const int64_t count;
  const bool wants_h;  // The gradient of the first state.
  Tensors from_y;
  Tensor h, c;
};

// c before each step.
Tensor earlier_memory(const Recurrence& r, const Tensor& memory) {
  const SymInt lanes = count_lanes({r.c, memory});
  const Tensor first = expand_lanes(r.c, lanes).unsqueeze(1), all = expand_lanes(memory, lanes);
  return r.reverse ? at::cat({all.slice(1, 1), first}, 1)
                   : at::cat({first, all.slice(1, 0, -1)}, 1);
}

// Without a fused cell, all that does not depend on the gradient is found for all steps at once.
StepGradients lstm_gradients(Backward& b, bool fused) {
  const auto& [steps, t] = std::tie(b.steps, b.t);
  Tensors workspaces, memories, slopes, into_memory, forget, found, projected;
  if (fused) {
    workspaces = steps.split(t.gates, true);
    memories = steps.split(t.inner, true);
    memories.push_back(steps.rows(b.r.c));
  } else {
    const Tensors g = t.gates.chunk(4, 3);
    const Tensor squashed = t.inner.tanh();
    Tensors each{at::sigmoid_backward(g[2], g[0]),
                 at::sigmoid_backward(earlier_memory(b.r, t.inner), g[1]),
                 at::tanh_backward(g[0], g[2]), at::sigmoid_backward(squashed, g[3])};
    for (auto& slope : each) slope = expand_lanes(slope, count_lanes({b.r.c, t.gates}));
    slopes = steps.split(at::cat(each, 3));
    into_memory = steps.split(at::tanh_backward(g[3], squashed));
    forget = steps.split(g[1]);
  }
  for (int64_t i = 0; i < b.count; ++i) {
    if (b.r.w_hr.defined()) b.h = steps.times(projected.emplace_back(b.h), b.r.w_hr);
    if (fused) {
      std::tie(found.emplace_back(), b.c, std::ignore) = at::_thnn_fused_lstm_cell_backward_impl(
          b.h, b.c, memories[i + 1], memories[i], workspaces[i], false);
    } else {
      const Tensor c = at::addcmul(b.c, b.h, into_memory[i]);
      found.push_back(at::cat({c, c, c, b.h}, 1) * slopes[i]);
      b.c = c * forget[i];
    }
    b.retreat(i, found.back());
  }
  const Tensor gates = steps.join(found);
  return {{gates, gates, steps.lanes(b.h), steps.lanes(b.c)}, steps.join(projected)};
}

StepGradients fused_gru_gradients(Backward& b) {
  const auto& [steps, t] = std::tie(b.steps, b.t);
  const Tensors workspaces = steps.split(at::cat({t.gates, t.previous, t.inner}, 3), true);
  Tensors input_side, state_side;
  for (int64_t i = 0; i < b.count; ++i) {
    Tensor direct;
    std::tie(input_side.emplace_back(), state_side.emplace_back(), direct, std::ignore,
             std::ignore) = at::_thnn_fused_gru_cell_backward(b.h, workspaces[i], false);
    b.retreat(i, state_side.back(), direct);
  }
  return {{steps.join(input_side), steps.join(state_side), steps.lanes(b.h), {}}, {}};
}

// Each gate's gradient is that of h times a slope, which is found for all steps at once.
StepGradients gru_gradients(Backward& b) {
  const auto& [steps, t] = std::tie(b.steps, b.t);
  const Tensors g = t.gates.chunk(3, 3);
  const Tensor candidate = at::tanh_backward(1 - g[1], g[2]);
  const Tensor reset = at::sigmoid_backward(candidate * t.inner, g[0]);
  const Tensor update = at::sigmoid_backward(t.previous - g[2], g[1]);
  const Tensors slopes = steps.split(at::stack({reset, update, candidate * g[0]}, 3)),
                kept = steps.split(g[1]);
  Tensors states, found;
  for (int64_t i = 0; i < b.count; ++i) {
    const Tensor h = states.emplace_back(b.h);
    b.retreat(i, found.emplace_back((h.unsqueeze(1) * slopes[i]).flatten(1)), h * kept[i]);
  }
  const Tensor state_side = steps.join(found);
  const Tensor shared = state_side.narrow_symint(3, 0, 2 * candidate.sym_size(3));
  return {{at::cat({shared, steps.join(states) * candidate}, 3), state_side, steps.lanes(b.h), {}},
          {}};
}

StepGradients plain_gradients(Backward& b) {
  const Tensors outputs = b.steps.split(b.t.gates);
  Tensors found;
  for (int64_t i = 0; i < b.count; ++i) {
    b.retreat(i, found.emplace_back(b.r.cell == Cell::kTanh
                                        ? at::tanh_backward(b.h, outputs[i])
                                        : at::threshold_backward(b.h, outputs[i], 0)));
  }
  const Tensor gates = b.steps.join(found);
  return {{gates, gates, b.steps.lanes(b.h), {}}, {}};
}

}  // namespace

Trace<> run_steps(const Recurrence& r, bool fused) {
  fused = fused && has_fused_cell(r);
  Forward f(r, fused);
  if (r.cell == Cell::kLstm) return lstm_steps(f, fused);
  return r.cell == Cell::kGru ? gru_steps(f, fused) : plain_steps(f);
}

StepGradients pull_back_steps(const Recurrence& r, const Trace<>& trace, bool fused, bool wants_h) {
  fused = fused && has_fused_cell(r);
  Backward b(r, trace, wants_h);
  if (r.cell == Cell::kLstm) return lstm_gradients(b, fused);
  if (r.cell == Cell::kGru) return fused ? fused_gru_gradients(b) : gru_gradients(b);
  return plain_gradients(b);
}

}  // namespace batchrules
