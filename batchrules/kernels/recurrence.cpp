#include "batchrules/kernels/recurrence.h"

namespace batchrules::kernels {

// Each thread packs the weight first, which takes eight rows to repay unless it is small.
bool recurrence_pays(const Tensor& x, const Tensor& weight) {
  const int64_t rows = x.size(1) * x.size(2) * (weight.size(0) == 1 ? x.size(0) : 1);
  return has_fast_product(x) && (rows >= 8 || weight.size(1) * weight.size(2) <= 1 << 17);
}

Trace<> recur(const Tensor& gates, const Tensor& h, const Tensor& c, const Tensor& weight,
              const Tensor& bias, Cell cell, bool reverse) {
  const int64_t lanes = gates.size(0), steps = gates.size(1), batch = gates.size(2),
                hidden = h.size(2);
  const auto sequence = [&](bool wanted) {
    return empty_if(wanted, {lanes, steps, batch, hidden}, at::kFloat);
  };
  const auto state = [&](bool wanted) {
    return empty_if(wanted, {lanes, batch, hidden}, at::kFloat);
  };
  const Trace<> trace{sequence(true), state(true),    state(c.defined()),
                      gates,          sequence(true), sequence(simd::gate_count(cell) > 1)};
  Tensors in{weight, bias, h, c};
  for (auto& each : in) each = dense(each, at::kFloat);
  simd::run(simd::Recurrence{{lanes, steps, batch, hidden, cell, reverse, lanes_of<float>(in[0])},
                             lanes_of<float>(in[1]),
                             lanes_of<float>(in[2]),
                             lanes_of<float>(in[3]),
                             pointer<float>(gates),
                             pointer<float>(trace.y),
                             pointer<float>(trace.previous),
                             pointer<float>(trace.inner),
                             pointer<float>(trace.last_h),
                             pointer<float>(trace.last_c)});
  return trace;
}

TraceGradients recur_backward(const Trace<>& trace, const Tensor& c, const Tensor& weight,
                              Cell cell, bool reverse) {
  Tensors in{weight, trace.y,     trace.last_h,   trace.last_c,
             c,      trace.gates, trace.previous, trace.inner};
  for (auto& each : in) each = dense(each, at::kFloat);
  const auto of = [&](size_t index) { return lanes_of<float>(in[index]); };
  const auto sizes = with_lanes(trace.gates, count_lanes(in));
  const at::DimVector state{sizes[0], sizes[2], weight.size(2)};
  TraceGradients grads{at::empty(sizes, at::kFloat),
                       empty_if(cell == Cell::kGru, sizes, at::kFloat),
                       at::empty(state, at::kFloat), empty_if(c.defined(), state, at::kFloat)};
  simd::run(simd::RecurrenceBackward{{sizes[0], sizes[1], sizes[2], state[2], cell, reverse, of(0)},
                                     of(1),
                                     of(2),
                                     of(3),
                                     of(4),
                                     of(5),
                                     of(6),
                                     of(7),
                                     pointer<float>(grads.input_side),
                                     pointer<float>(grads.state_side),
                                     pointer<float>(grads.first_h),
                                     pointer<float>(grads.first_c)});
  if (cell != Cell::kGru) grads.state_side = grads.input_side;
  return grads;
}

}  // namespace batchrules::kernels
