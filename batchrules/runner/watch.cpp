// Watches the operators of one run of a model, in front of every transform, for what its Python
// code cannot see: errors that the model catches, writes to its state, and PyTorch's loop fallback.
#include <ATen/functorch/BatchedFallback.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include "batchrules/core/call.h"

namespace batchrules {
namespace {

// No tensor has this key, and it comes before functorch's.
constexpr auto kWatchKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
constexpr c10::DispatchKeySet kBelowWatch(c10::DispatchKeySet::FULL_AFTER, kWatchKey);

enum Written : int8_t { kUnwritten, kIdempotent, kChanged };

// Laid out as in _runner/isolation/watch.py.
struct Watch {
  int64_t count;  // Of the three arrays.
  const c10::TensorImpl* const* tensors;
  const bool* refused;  // A write to this tensor raises before it happens.
  int8_t* written;
  int64_t level;  // Of the run's vmap, or 0 for ordinary autograd.
  int64_t operators;
  int64_t errors;  // Those that a loop would not have raised for every sample.
  int64_t narrow;  // Whether any argument was of 16 bits.
  int64_t reports_leaves;
  void (*loops_over)(const char* name);
};

thread_local Watch* current_watch = nullptr;

// These are defined in Python.
void tell_python(const char* name, Stack arguments) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  without_transforms([&] { op.callBoxed(arguments); });
}

bool shares_memory(const c10::TensorImpl* a, const c10::TensorImpl* b) {
  return a == b || (a->has_storage() && b->has_storage() &&
                    a->unsafe_storage().is_alias_of(b->unsafe_storage()));
}

void note_write(Watch& watch, const c10::FunctionSchema& schema, const IValue& argument) {
  const Written how = schema.name() == "aten::embedding_renorm_" ? kIdempotent : kChanged;
  bool refused = false;
  any_tensor(argument, [&](const Tensor& tensor) {
    const Tensor target = innermost_value(tensor);
    for (int64_t i = 0; i < watch.count; ++i) {
      if (!shares_memory(target.unsafeGetTensorImpl(), watch.tensors[i])) continue;
      watch.written[i] = std::max<int8_t>(watch.written[i], how);
      refused |= watch.refused[i];
    }
    return false;
  });
  TORCH_CHECK(!refused, schema.name(), " writes to a tensor of the model or of the batch");
}

void note_writes(Watch& watch, const c10::FunctionSchema& schema, std::span<const IValue> values) {
  using std::operator""sv;  // These compare their lengths first.
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& argument = schema.arguments()[i];
    if (argument.alias_info() && argument.alias_info()->isWrite()) {
      note_write(watch, schema, values[i]);
    } else if (argument.name() == "running_mean"sv || argument.name() == "running_var"sv) {
      // The schemas of the norms do not say that they update these.
      for (const char* mode : {"training", "use_input_stats"}) {
        const auto index = schema.argumentIndexWithName(mode);
        if (index && values[*index].toBool()) note_write(watch, schema, values[i]);
      }
    }
  }
  // This is the one operator that an assignment to .data calls.
  if (schema.name() == "aten::_has_compatible_shallow_copy_type") {
    note_write(watch, schema, values[0]);
  }
}

void note_arguments(Watch& watch, std::span<const IValue> values) {
  for (const auto& value : values) {
    if (value.isGenerator()) tell_python("batchrules::_met_generator", {value});
  }
  any_tensor(values, [&](const Tensor& tensor) {
    watch.narrow |= at::isReducedFloatingType(tensor.scalar_type());
    if (watch.reports_leaves && tensor.requires_grad() && tensor.is_leaf() &&
        grad_level(tensor) == 0) {
      tell_python("batchrules::_met_leaf", {tensor});
    }
    return false;
  });
}

// Then a model that catches the error takes the branch that it takes in a loop.
bool raises_for_every_sample(const c10::OperatorHandle& op, const Stack& arguments, int64_t level) {
  const auto nested = [&](const Tensor& each) {
    return (batch_levels(each) & ~(1ULL << level)) != 0;
  };
  if (op.schema().is_mutable() || any_tensor(std::span(arguments), nested)) return false;
  bool all = true;
  without_transforms([&] {
    for (int64_t row = 0, rows = 1; all && row < rows; ++row) {
      Stack sample;
      for (const auto& argument : arguments) {
        sample.push_back(map_tensors(argument, [&](const Tensor& each) {
          const Dims levels = levels_by_dim(each);
          const int64_t dim = std::ranges::find(levels, level) - levels.begin();
          const Tensor value = innermost_value(each);
          if (dim == value.dim()) return value;
          rows = value.size(dim);
          return value.select(dim, row);
        }));
      }
      try {
        op.callBoxed(sample);
        all = false;
      } catch (const c10::Error&) {
      }
    }
  });
  return all;
}

// A warning is the only trace that the fallback leaves, so it is known by its text.
class FallbackListener final : public c10::WarningHandler {
 public:
  explicit FallbackListener(const Watch& watch) : watch_(watch) {}

  void process(const c10::Warning& warning) override {
    constexpr std::string_view kLead = "not yet implemented the batching rule for ";
    const std::string& text = warning.msg();
    const size_t found = text.find(kLead), start = found + kLead.size();
    if (found == std::string::npos) return before_->process(warning);
    watch_.loops_over(text.substr(start, text.find(". ", start) - start).c_str());
  }

 private:
  const Watch& watch_;
  c10::WarningHandler* before_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// An operator that is defined in Python sends its warnings there, past the listener.
class CustomFallback {
 public:
  static bool awaits(const c10::OperatorHandle& op, std::span<const IValue> values) {
    using enum c10::DispatchKey;
    const auto has = [&](c10::DispatchKey key) { return op.hasKernelForDispatchKey(key); };
    return !op.schema().name().starts_with("aten::") &&
           std::ranges::any_of(std::array{CPU, CUDA, CompositeExplicitAutograd}, has) &&
           std::ranges::none_of(std::array{FuncTorchBatched, FuncTorchBatchedDecomposition,
                                           FuncTorchDynamicLayerFrontMode},
                                has) &&
           any_tensor(values, [](const Tensor& each) { return batch_levels(each) != 0; });
  }

  CustomFallback() { at::functorch::setVmapFallbackWarningEnabled(false); }
  ~CustomFallback() {
    if (warned_) at::functorch::setVmapFallbackWarningEnabled(true);
  }

 private:
  const bool warned_ = at::functorch::isVmapFallbackWarningEnabled();
};

void watch_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard outermost_only(kWatchKey);
  const auto below = keys & kBelowWatch;
  if (!current_watch) return op.redispatchBoxed(below, stack);  // On a thread of autograd's.

  Watch& watch = *current_watch;
  const auto values = std::span<const IValue>(*stack).last(op.schema().arguments().size());
  ++watch.operators;
  note_writes(watch, op.schema(), values);
  note_arguments(watch, values);
  if (watch.level == 0) return op.redispatchBoxed(below, stack);

  const Stack arguments(values.begin(), values.end());
  FallbackListener listener(watch);
  std::optional<CustomFallback> quiet;
  if (CustomFallback::awaits(op, values)) {
    quiet.emplace();
    watch.loops_over(c10::toString(op.operator_name()).c_str());
  }
  try {
    op.redispatchBoxed(below, stack);
  } catch (const c10::Error&) {
    watch.errors += !raises_for_every_sample(op, arguments, watch.level);
    throw;
  } catch (...) {
    // From Python. In a backward pass, that is how a checkpoint ends its recomputation.
    watch.errors += torch::autograd::get_current_graph_task_id() == -1;
    throw;
  }
}

// In a loop there is next to nothing to note of an operator that neither writes nor draws, and
// boxing its arguments would cost a tenth of a small step.
template <class Op, class Schema = typename Op::schema>
struct Unboxed;
template <class Op, class... Arguments>
struct Unboxed<Op, Tensor(Arguments...)> {
  static Tensor call(c10::DispatchKeySet keys, Arguments... arguments) {
    Watch* const watch = current_watch;
    if (!watch || watch->level || watch->reports_leaves) {
      static const auto op =
          c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
      Stack stack{IValue(arguments)...};
      watch_call(op, keys, &stack);
      return std::move(stack.back()).toTensor();
    }
    const c10::impl::ExcludeDispatchKeyGuard outermost_only(kWatchKey);
    ++watch->operators;
    watch->narrow |= at::isReducedFloatingType(std::get<0>(std::tie(arguments...)).scalar_type());
    return Op::redispatch(keys & kBelowWatch, arguments...);
  }
};

template <class... Ops>
void watch_unboxed(torch::Library& library) {
  (library.impl(c10::toString(c10::OperatorName(Ops::name, Ops::overload_name)).c_str(),
                Unboxed<Ops>::call),
   ...);
}

}  // namespace

// Those that most backward passes are made of.
TORCH_LIBRARY_IMPL(aten, TESTING_ONLY_GenericMode, library) {
  using namespace at::_ops;
  watch_unboxed<t, transpose_int, view, reshape, expand, detach, mm, sum_dim_IntList>(library);
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&watch_call>());
}

}  // namespace batchrules

// Watches this thread, or stops if given null. Returns the earlier watch.
extern "C" C10_EXPORT void* batchrules_watch(void* watch) {
  using namespace batchrules;
  c10::impl::tls_set_dispatch_key_included(kWatchKey, watch != nullptr);
  return std::exchange(current_watch, static_cast<Watch*>(watch));
}
