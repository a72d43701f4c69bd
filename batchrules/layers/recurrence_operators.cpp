// LSTM, GRU and RNN layers and cells, caught above autograd. Below it they are already single steps
// that add in place to a state which the samples share.
#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>

#include <map>

#include "batchrules/core/autocast.h"
#include "batchrules/core/rules.h"
#include "batchrules/layers/recurrence.h"

namespace batchrules {
namespace {

using adapter::from_value;

// Only an LSTM has c.
struct States {
  Tensor h, c;
};

States read_states(const IValue& value, Cell cell) {
  if (cell != Cell::kLstm) return {value.toTensor(), Tensor()};
  const auto states = from_value<Tensors>(value);
  RULE_CHECK(states.size() == 2, "expected two hidden states, but got ", states.size());
  return {states.front(), states.back()};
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

// The first and the last of a packed batch's sizes, which stand for all. Padded input has none.
Dims outer_batch_sizes(Call& call) {
  const auto index = call.schema().argumentIndexWithName("batch_sizes");
  if (!index) return {};
  const Tensor sizes = call[*index].toTensor();
  return {sizes[0].item().toLong(), sizes[-1].item().toLong()};
}

// Call::probe on a time step or two. The sizes of a packed batch cannot be zeros.
Stack probe_briefly(Call& call, const Dims& batch_sizes) {
  const auto batch_first = call.schema().argumentIndexWithName("batch_first");
  return call.probe([&](Stack& sample) {
    const Tensor x = sample[0].toTensor();
    if (batch_first) sample[0] = x.slice(sample[*batch_first].toBool(), 0, 1);
    if (batch_sizes.empty()) return;
    sample[0] = x.new_zeros_symint({batch_sizes[0] + batch_sizes[1], x.sym_size(-1)});
    sample[1] = at::tensor(batch_sizes, at::kLong);
  });
}

// The dtypes of the loop's results where the arguments' differ, or under autocast. They depend on
// the backend that PyTorch picks, so they are read off one sample, once for each kind of call.
std::vector<ScalarType> result_dtypes(Call& call) {
  const Tensor x = call[0].toTensor();
  const auto& context = at::globalContext();
  std::string kind = c10::str(call.name(), x.device(), context.userEnabledCuDNN(),
                              context.userEnabledMkldnn(), at::GradMode::is_enabled());
  if (autocast_on(x)) kind += c10::toString(at::autocast::get_autocast_dtype(x.device().type()));
  const Dims sizes = outer_batch_sizes(call);
  if (!sizes.empty() && sizes[0] != sizes[1]) kind += "ragged";
  any_tensor(call.values(), [&](const Tensor& each) {
    kind += c10::str(each.scalar_type(), each.dim(), each.sym_numel() == 0);
    return false;
  });
  thread_local std::map<std::string, std::vector<ScalarType>> known;
  if (const auto found = known.find(kind); found != known.end()) return found->second;
  std::vector<ScalarType> dtypes;
  for (const auto& result : probe_briefly(call, sizes))
    dtypes.push_back(result.toTensor().scalar_type());
  return known[kind] = dtypes;
}

// Runs `compute` with all tensors in one dtype: on a GPU that of the loop's result, and on the CPU
// at least float32. There the probe has to wait until the shapes have been checked.
void in_one_dtype(Call& call, c10::function_ref<Tensors(std::span<const IValue>)> compute) {
  const Tensor x = call[0].toTensor();
  if (!x.is_floating_point()) return call.stock();
  const auto differs = [&](const Tensor& each) {
    return each.is_floating_point() && each.scalar_type() != x.scalar_type();
  };
  const bool mixed = autocast_on(x) || any_tensor(call.values(), differs);
  const size_t lengths = call.schema().argumentIndexWithName("batch_sizes").value_or(-1);
  RULE_CHECK(!mixed || lengths == size_t(-1) || autocast_on(x),
             "the input and the parameters have different dtypes");
  const ScalarType dtype = x.is_cpu() ? at::toOpMathType(x.scalar_type())
                           : mixed    ? result_dtypes(call).front()
                                      : x.scalar_type();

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
  const auto dtypes =
      mixed ? result_dtypes(call) : std::vector(call.schema().returns().size(), x.scalar_type());
  Stack returned;
  for (size_t i = 0; i < dtypes.size(); ++i) returned.emplace_back(cast(results[i], dtypes[i]));
  call.finish(std::move(returned));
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
Trace<> run_packed(Recurrence r, std::vector<Segment> segments) {
  const Tensor data = r.x;
  States states{r.h, r.c};
  Tensors ys;
  RULE_CHECK(r.h.sym_size(0) == segments[0].batch, "expected a hidden state for each of ",
             segments[0].batch, " sequences");
  if (r.reverse) std::reverse(segments.begin(), segments.end());
  for (const auto& [offset, steps, batch] : segments) {
    r.x = data.narrow(0, offset, steps * batch).unflatten(0, {steps, batch});
    r.h = states.h.narrow(0, 0, batch);
    if (r.c.defined()) r.c = states.c.narrow(0, 0, batch);
    check(r);
    const Trace<> results = r.run();
    ys.push_back(results.y.flatten(0, 1));
    states.h = at::cat({results.last_h, states.h.slice(0, batch)});
    if (r.c.defined()) states.c = at::cat({results.last_c, states.c.slice(0, batch)});
  }
  if (r.reverse) std::reverse(ys.begin(), ys.end());
  return {at::cat(ys), states.h, states.c};
}

// The arguments of the call, by their names in its schema.
struct Arguments {
  const IValue& operator[](const char* name) const {
    return values[Call::current().schema().argumentIndexWithName(name).value()];
  }
  Tensor tensor(const char* name) const { return from_value<Tensor>((*this)[name]); }

  std::span<const IValue> values;
};

// For padded and for packed input.
Trace<> run_layers(Tensor x, Arguments arguments, Cell cell,
                   c10::function_ref<Trace<>(const Recurrence&)> run) {
  const States states = read_states(arguments["hx"], cell);
  const Tensors parameters = from_value<Tensors>(arguments["params"]);
  const bool biased = arguments["has_biases"].toBool(), training = arguments["train"].toBool();
  const int64_t layers = arguments["num_layers"].toInt(),
                directions = 1 + arguments["bidirectional"].toBool();
  const double dropout = arguments["dropout"].toDouble();
  for (const auto& state : {states.h, states.c}) {
    RULE_CHECK(!state.defined() ||
                   (layers > 0 && state.dim() == 3 && state.sym_size(0) == layers * directions),
               "expected hidden states of shape [layers * directions, N, H]");
  }
  const bool projected = cell == Cell::kLstm && states.h.sym_size(2) != states.c.sym_size(2);
  const int64_t each = 2 + 2 * biased + projected;
  RULE_CHECK(std::ssize(parameters) == layers * directions * each,
             "got an incorrect number of RNN parameters");

  Tensors last_h, last_c;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (layer > 0 && training && dropout != 0) x = at::dropout(x, dropout, true);
    Tensors ys;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t index = layer * directions + direction;
      auto next = parameters.begin() + index * each;
      const auto take = [&](bool present) { return present ? *next++ : Tensor(); };
      const Trace<> results = run({{.x = x,
                                    .h = states.h[index],
                                    .c = states.c.defined() ? states.c[index] : Tensor(),
                                    .w_ih = take(true),
                                    .w_hh = take(true),
                                    .b_ih = take(biased),
                                    .b_hh = take(biased),
                                    .w_hr = take(projected)},
                                   cell,
                                   direction == 1});
      ys.push_back(results.y);
      last_h.push_back(results.last_h);
      last_c.push_back(results.last_c);
    }
    x = directions == 1 ? ys[0] : at::cat(ys, -1);
  }
  return {x, at::stack(last_h), cell == Cell::kLstm ? at::stack(last_c) : Tensor()};
}

Trace<> run_checked(const Recurrence& r) {
  check(r);
  return r.run();
}

Tensors padded(Arguments arguments, Cell cell) {
  const Tensor x = arguments.tensor("input");
  const bool batch_first = arguments["batch_first"].toBool();
  RULE_CHECK(x.dim() == 3, "expected an input of 3 dimensions, but got ", x.dim());
  RULE_CHECK(x.sym_size(batch_first) > 0, "expected a sequence length larger than 0");
  Trace<> results = run_layers(batch_first ? x.transpose(0, 1) : x, arguments, cell, run_checked);
  if (batch_first) results.y = results.y.transpose(0, 1);
  return listed(results);
}

Tensors packed(Arguments arguments, Cell cell) {
  const Tensor data = arguments.tensor("data");
  const auto segments = read_segments(arguments.tensor("batch_sizes"), data);
  return listed(run_layers(data, arguments, cell,
                           [&](const Recurrence& r) { return run_packed(r, segments); }));
}

Tensors one_step(Arguments arguments, Cell cell) {
  const States states = read_states(arguments["hx"], cell);
  const Tensor x = arguments.tensor("input");
  RULE_CHECK(x.dim() == 2, "expected an input of 2 dimensions, but got ", x.dim());
  const Trace<> results =
      run_checked({{x.unsqueeze(0), states.h, states.c, arguments.tensor("w_ih"),
                    arguments.tensor("w_hh"), arguments.tensor("b_ih"), arguments.tensor("b_hh")},
                   cell,
                   false});
  return {results.last_h, results.last_c};
}

// oneDNN's LSTM layer, for batched cotangents of a forward pass that ran outside every transform.
// Its workspace is opaque, so the layer runs again, once for all of them. The first arguments, and
// the results, are x, the two weights, the two biases, h and c.
void onednn_backward(Call& call) {
  if (!any_tensor(call.values(), [](const Tensor& each) { return batch_levels(each) != 0; }))
    return call.stock();
  const Arguments arguments{call.values()};
  const bool biased = arguments["has_biases"].toBool(), reverse = arguments["reverse"].toBool();
  Tensors inputs, cotangents;
  for (const auto& value : call.values().first(call.schema().returns().size()))
    inputs.push_back(value.toTensor());
  RULE_CHECK(inputs[0].dim() == 3, "expected an input of 3 dimensions, but got ", inputs[0].dim());
  const ScalarType wide = at::toOpMathType(inputs[0].scalar_type());
  for (const char* name : {"grad_output", "grad_hy", "grad_cy"})
    cotangents.push_back(cast(arguments.tensor(name), wide));
  const auto layer = [&](const Tensors& tensors) {
    auto next = tensors.begin();
    const auto take = [&](bool present = true) {
      const Tensor& tensor = *next++;
      return present ? cast(tensor, wide) : Tensor();
    };
    const Tensor x = take(), w_ih = take(), w_hh = take(), b_ih = take(biased), b_hh = take(biased),
                 h = take(), c = take();
    return listed(run_checked({{x, h, c, w_ih, w_hh, b_ih, b_hh}, Cell::kLstm, reverse}));
  };
  const Tensors grads = pull_back(layer, inputs, std::vector(inputs.size(), true), cotangents);
  call.finish({grads.begin(), grads.end()});
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kRewrite, onednn_backward, {"mkldnn_rnn_layer_backward"});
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
                     [&](std::span<const IValue> arguments) { return compute({arguments}, kind); });
      };
      rules.handle(Kind::kRewrite, handler, {c10::str(cell.first, form.first).c_str()});
    }
  }
}

}  // namespace batchrules
