// LSTM, GRU and RNN layers and cells, caught above autograd. Below it they are already single steps
// that add in place to a state which the samples share.
#include <ATen/OpMathType.h>

#include "batchrules/core/autocast.h"
#include "batchrules/core/rules.h"
#include "batchrules/forward/recurrence.h"

namespace batchrules {
namespace {

using adapter::from_value;

// One tensor, or an LSTM's two.
Tensors read_states(const IValue& value, Cell cell) {
  if (cell != Cell::kLstm) return {value.toTensor(), Tensor()};
  const auto states = from_value<Tensors>(value);
  RULE_CHECK(states.size() == 2, "expected two hidden states, but got ", states.size());
  return states;
}

// PyTorch's oneDNN kernel trusts these sizes, so the checks cannot be left to a probe.
void check(const Recurrence& r) {
  const auto expect = [](const Tensor& tensor, const Shape& sizes, const char* name) {
    RULE_CHECK(!tensor.defined() || tensor.sym_sizes() == c10::SymIntArrayRef(sizes), "expected ",
               name, " of shape ", c10::SymIntArrayRef(sizes), ", but got ", tensor.sym_sizes());
  };
  RULE_CHECK(r.h.dim() == 2 && (!r.c.defined() || r.c.dim() == 2),
             "a hidden state has the wrong number of dimensions");
  const SymInt batch = r.x.sym_size(1), state = r.h.sym_size(1),
               hidden = r.w_hr.defined() ? r.c.sym_size(1) : state;
  const SymInt gates = hidden * simd::gate_count(r.cell);
  expect(r.h, {batch, state}, "a hidden state");
  expect(r.c, {batch, hidden}, "a cell state");
  expect(r.w_ih, {gates, r.x.sym_size(2)}, "input weights");
  expect(r.w_hh, {gates, state}, "hidden weights");
  expect(r.b_ih, {gates}, "an input bias");
  expect(r.b_hh, {gates}, "a hidden bias");
  expect(r.w_hr, {state, hidden}, "a projection");
}

// Call::probe for a packed batch, whose argument `lengths` cannot be zeros.
Stack probe_packed(Call& call, size_t lengths) {
  Dims sizes;
  for (const auto& entry : call[lengths].toTensor().unbind())
    sizes.push_back(entry.item().toLong());
  return call.probe(
      [&](Stack& sample) { sample[lengths] = at::tensor(at::IntArrayRef(sizes), at::kLong); });
}

// Runs `compute` with all tensors in one dtype. Under autocast the loop's dtypes depend on the
// cell and the device, so the results' are read off one sample, once the shapes have been checked.
void in_one_dtype(Call& call, c10::function_ref<Tensors(std::span<const IValue>)> compute) {
  const Tensor x = call[0].toTensor();
  if (!x.is_floating_point()) return call.stock();
  const auto differs = [&](const Tensor& each) {
    return each.is_floating_point() && each.scalar_type() != x.scalar_type();
  };
  const bool mixed = autocast_on(x) || any_tensor(call.values(), differs);
  const ScalarType dtype =
      mixed || x.is_cpu() ? at::toOpMathType(x.scalar_type()) : x.scalar_type();
  const size_t lengths = call.schema().argumentIndexWithName("batch_sizes").value_or(-1);

  Stack arguments(call.values().begin(), call.values().end());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (i == lengths) continue;
    arguments[i] = map_tensors(arguments[i], [&](const Tensor& each) {
      RULE_CHECK(each.is_floating_point() && each.device() == x.device(),
                 "expected floating-point tensors on one device");
      return cast(each, dtype);
    });
  }
  const Tensors results = compute(arguments);
  Stack like(call.schema().returns().size(), x);
  RULE_CHECK(!mixed || lengths == size_t(-1) || autocast_on(x),
             "the input and the parameters have different dtypes");
  if (mixed) like = lengths == size_t(-1) ? call.probe() : probe_packed(call, lengths);
  for (size_t i = 0; i < like.size(); ++i)
    like[i] = cast(results[i], like[i].toTensor().scalar_type());
  call.finish(std::move(like));
}

// Consecutive steps of a packed batch that have the same number of sequences.
struct Segment {
  int64_t offset, steps, batch;
};

std::vector<Segment> read_segments(const Tensor& batch_sizes, const Tensor& data) {
  RULE_CHECK(batch_sizes.dim() == 1 && batch_sizes.sym_numel() > 0,
             "expected a list of batch sizes");
  std::vector<Segment> segments;
  int64_t offset = 0;
  for (const auto& entry : batch_sizes.unbind()) {
    const int64_t batch = entry.item().toLong();
    RULE_CHECK(batch > 0 && (segments.empty() || batch <= segments.back().batch),
               "batch sizes must be positive and never grow");
    if (segments.empty() || batch != segments.back().batch) segments.push_back({offset, 0, batch});
    ++segments.back().steps;
    offset += batch;
  }
  RULE_CHECK(data.dim() == 2 && data.sym_size(0) == offset,
             "the batch sizes do not add up to the rows of the data");
  return segments;
}

// r.x: [rows, I]. A sequence's state is left alone in the segments that it does not reach.
Tensors run_packed(Recurrence r, std::vector<Segment> segments) {
  const Tensor data = r.x;
  Tensors states{r.h, r.c}, ys;
  RULE_CHECK(r.h.sym_size(0) == segments[0].batch, "expected a hidden state for each of ",
             segments[0].batch, " sequences");
  if (r.reverse) std::reverse(segments.begin(), segments.end());
  for (const auto& [offset, steps, batch] : segments) {
    r.x = data.narrow(0, offset, steps * batch).unflatten(0, {steps, batch});
    r.h = states[0].narrow(0, 0, batch);
    if (r.c.defined()) r.c = states[1].narrow(0, 0, batch);
    check(r);
    const Tensors results = r.run();
    ys.push_back(results[0].flatten(0, 1));
    for (size_t i = 0; i < 2 && states[i].defined(); ++i)
      states[i] = at::cat({results[i + 1], states[i].slice(0, batch)});
  }
  if (r.reverse) std::reverse(ys.begin(), ys.end());
  return {at::cat(ys), states[0], states[1]};
}

// The arguments from the hidden state on are the same for padded and for packed input.
Tensors run_layers(Tensor x, std::span<const IValue> arguments, Cell cell,
                   c10::function_ref<Tensors(const Recurrence&)> run) {
  const Tensors states = read_states(arguments[0], cell),
                parameters = from_value<Tensors>(arguments[1]);
  const bool biased = arguments[2].toBool(), training = arguments[5].toBool();
  const int64_t layers = arguments[3].toInt(), directions = 1 + arguments[6].toBool();
  const double dropout = arguments[4].toDouble();
  for (const auto& state : states) {
    RULE_CHECK(!state.defined() ||
                   (layers > 0 && state.dim() == 3 && state.sym_size(0) == layers * directions),
               "expected hidden states of shape [layers * directions, N, H]");
  }
  const bool projected = cell == Cell::kLstm && states[0].sym_size(2) != states[1].sym_size(2);
  const int64_t each = 2 + 2 * biased + projected;
  RULE_CHECK(std::ssize(parameters) == layers * directions * each,
             "got an incorrect number of RNN parameters");

  Tensors last_h, last_c;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (layer > 0 && training && dropout != 0) x = at::dropout(x, dropout, true);
    Tensors ys;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t index = layer * directions + direction;
      const auto parameter = [&](bool present, int64_t place) {
        return present ? parameters[index * each + place] : Tensor();
      };
      const Tensors results =
          run({x, states[0][index], states[1].defined() ? states[1][index] : Tensor(),
               parameter(true, 0), parameter(true, 1), parameter(biased, 2), parameter(biased, 3),
               parameter(projected, each - 1), cell, direction == 1});
      ys.push_back(results[0]);
      last_h.push_back(results[1]);
      last_c.push_back(results[2]);
    }
    x = directions == 1 ? ys[0] : at::cat(ys, -1);
  }
  return {x, at::stack(last_h), cell == Cell::kLstm ? at::stack(last_c) : Tensor()};
}

Tensors run_checked(const Recurrence& r) {
  check(r);
  return r.run();
}

Tensors padded(std::span<const IValue> arguments, Cell cell) {
  const Tensor x = arguments[0].toTensor();
  const bool batch_first = arguments[8].toBool();
  RULE_CHECK(x.dim() == 3, "expected an input of 3 dimensions, but got ", x.dim());
  RULE_CHECK(x.sym_size(batch_first) > 0, "expected a sequence length larger than 0");
  Tensors results =
      run_layers(batch_first ? x.transpose(0, 1) : x, arguments.subspan(1), cell, run_checked);
  if (batch_first) results[0] = results[0].transpose(0, 1);
  return results;
}

Tensors packed(std::span<const IValue> arguments, Cell cell) {
  const Tensor data = arguments[0].toTensor();
  const auto segments = read_segments(arguments[1].toTensor(), data);
  return run_layers(data, arguments.subspan(2), cell,
                    [&](const Recurrence& r) { return run_packed(r, segments); });
}

Tensors one_step(std::span<const IValue> arguments, Cell cell) {
  const auto at = [&](size_t index) { return from_value<Tensor>(arguments[index]); };
  const Tensors states = read_states(arguments[1], cell);
  RULE_CHECK(at(0).dim() == 2, "expected an input of 2 dimensions, but got ", at(0).dim());
  const Tensors results = run_checked(
      {at(0).unsqueeze(0), states[0], states[1], at(2), at(3), at(4), at(5), {}, cell, false});
  return {results[1], results[2]};
}

}  // namespace

RULES(rules) {
  const std::pair<const char*, Cell> cells[] = {{"lstm", Cell::kLstm},
                                                {"gru", Cell::kGru},
                                                {"rnn_tanh", Cell::kTanh},
                                                {"rnn_relu", Cell::kRelu}};
  const std::pair<const char*, decltype(&padded)> forms[] = {
      {".input", padded}, {".data", packed}, {"_cell", one_step}};
  for (const auto& cell : cells) {
    for (const auto& form : forms) {
      const auto handler = [kind = cell.second, compute = form.second](Call& call) {
        in_one_dtype(call,
                     [&](std::span<const IValue> arguments) { return compute(arguments, kind); });
      };
      rules.handle(Kind::kRewrite, handler, {c10::str(cell.first, form.first).c_str()});
    }
  }
}

}  // namespace batchrules
