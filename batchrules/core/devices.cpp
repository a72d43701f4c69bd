#include "batchrules/core/devices.h"

#include "batchrules/core/fused.h"

namespace batchrules {
namespace {

// Along dimension 0. The others keep their order in memory, since users go on to view them.
Tensor join_pieces(Tensors pieces) {
  const Tensor first = pieces.front();
  if (!first.defined()) return first;
  Dims order = dim_range(0, first.dim()), inverse = order;
  std::stable_sort(order.begin() + 1, order.end(),
                   [&](int64_t a, int64_t b) { return first.sym_stride(a) > first.sym_stride(b); });
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = i;
  for (auto& piece : pieces) piece = piece.permute(order);
  return at::cat(pieces).permute(inverse);
}

// Calls `run(start, length)` on equal pieces of [0, count), and joins each of its results.
Tensors over_pieces(const SymInt& count, const SymInt& most,
                    c10::function_ref<Tensors(int64_t, int64_t)> run) {
  const int64_t total = count.guard_int(__FILE__, __LINE__);
  const int64_t pieces = (total - 1) / most.guard_int(__FILE__, __LINE__) + 1;
  std::vector<Tensors> columns;
  for (int64_t i = 0; i < pieces; ++i) {
    const int64_t start = total * i / pieces;
    const Tensors results = run(start, total * (i + 1) / pieces - start);
    columns.resize(results.size());
    for (size_t j = 0; j < results.size(); ++j) columns[j].push_back(results[j]);
  }
  Tensors joined;
  for (auto& column : columns) joined.push_back(join_pieces(std::move(column)));
  return joined;
}

}  // namespace

SymInt int32_samples(const Tensor& like, const SymInt& elements) {
  return like.is_cpu() ? SymInt(INT64_MAX) : how_many(elements, INT32_MAX);
}

bool has_kernel(const char* name, const Tensor& tensor) {
  using c10::DispatchKey;
  const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
  // A tracer's tensors name a device, and run the meta kernel.
  const bool traced =
      tensor.key_set().has(DispatchKey::Python) || tensor.key_set().has(DispatchKey::Functionalize);
  return op && op->hasKernelForDispatchKey(tensor.options().computeDispatchKey()) &&
         (!traced || op->hasKernelForDispatchKey(DispatchKey::Meta));
}

void in_batches_of(const SymInt& most, Call& call, c10::function_ref<void(Call&)> rule) {
  if (most.maybe_as_int() == INT64_MAX || batch_size() <= most) return rule(call);
  const Stack arguments(call.values().begin(), call.values().end());
  const Tensors joined = over_pieces(batch_size(), most, [&](int64_t start, int64_t length) {
    const auto cut = [&](const Tensor& each) {
      const Batched given = Batched::unwrap(each);
      if (!given.batched()) return each;
      return Batched::first(given.batch_first().narrow(0, start, length)).wrap();
    };
    Stack piece;
    for (const auto& argument : arguments) piece.push_back(map_tensors(argument, cut));
    call.restart(std::move(piece));
    with_batch_size(length, [&] { rule(call); });
    Tensors results;
    for (const auto& result : call.values()) {
      const bool batched = result.isTensor() && is_batched(result.toTensor());
      results.push_back(batched ? Batched::unwrap(result.toTensor()).batch_first() : Tensor());
    }
    return results;
  });
  for (size_t i = 0; i < joined.size(); ++i) {
    if (joined[i].defined()) call[i] = Batched::first(joined[i]).wrap();
  }
}

Tensors in_lanes_of(const SymInt& most, const Tensors& tensors, TensorFunction function) {
  const SymInt lanes = count_lanes(tensors);
  if (most.maybe_as_int() == INT64_MAX || lanes <= most) return function(tensors);
  return over_pieces(lanes, most, [&](int64_t start, int64_t length) {
    Tensors piece = tensors;
    for (auto& each : piece) {
      if (each.defined() && each.sym_size(0) != 1) each = each.narrow(0, start, length);
    }
    return function(piece);
  });
}

}  // namespace batchrules
