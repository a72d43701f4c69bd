// Watches the operators of one run of a model, in front of every transform, for what its Python
// code cannot see: errors that the model catches, writes to its state, and PyTorch's loop fallback.
#include <ATen/functorch/BatchedFallback.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <map>

#include "batchrules/runner/journal.h"

namespace batchrules {
namespace {

using std::operator""sv;  // These compare their lengths first.

// No tensor has this key, and it comes before functorch's.
constexpr auto kWatchKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
constexpr c10::DispatchKeySet kBelowWatch(c10::DispatchKeySet::FULL_AFTER, kWatchKey);

// What Python asks for each tensor, by a letter.
constexpr char kRefused = 'r';  // A write raises before it happens. It is reported too.
constexpr char kOwn = 'o';      // It was made for this run. Nothing is reported.
constexpr char kKept = 'k';     // An earlier run has left it behind. A read is reported.

struct Watch {
  std::vector<const c10::TensorImpl*> tensors;
  std::string roles;
  int64_t level;  // Of the run's vmap, or 0 for ordinary autograd.
  bool reports_leaves;
  bool reports_draws;              // Dropout is then off.
  std::optional<Journal> journal;  // If no write may outlast the run.
  std::unordered_set<const c10::StorageImpl*> kept;
  std::unique_ptr<Watch> outer;

  std::map<size_t, bool> writes;  // By the tensor's index: whether doing it again changes more.
  std::vector<std::string> loops;
  int64_t operators = 0;
  bool errors = false;  // Any that a loop would not have raised for every sample.
  bool narrow = false;  // Whether any argument was of 16 bits.
  bool read_kept = false;
};

thread_local std::unique_ptr<Watch> current_watch;

// These are defined in Python.
void tell_python(const char* name, Stack arguments) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  without_transforms([&] { op.callBoxed(arguments); });
}

bool shares_memory(const c10::TensorImpl* a, const c10::TensorImpl* b) {
  return a == b || (a->has_storage() && b->has_storage() &&
                    a->unsafe_storage().is_alias_of(b->unsafe_storage()));
}

// A loop's write to older memory is undone later. Under vmap the results may still refer to it.
void note_old_write(Watch& watch, const c10::OperatorHandle& op, const Tensor& target) {
  const std::string& name = op.schema().name();
  if (name.starts_with("fsdp::")) return;  // It gathers weights, into memory that it then frees.
  if (watch.level == 0) return without_transforms([&] { watch.journal->save(target); });
  if (op.hasTag(at::Tag::inplace_view)) return;
  watch.errors = true;
  TORCH_CHECK(false, name, " writes in place to a tensor that the loss has captured");
}

void note_write(Watch& watch, const c10::OperatorHandle& op, const IValue& argument) {
  const std::string& name = op.schema().name();
  bool refused = false;
  any_tensor(argument, [&](const Tensor& tensor) {
    const Tensor target = innermost_value(tensor);
    for (size_t i = 0; i < watch.tensors.size(); ++i) {
      if (watch.roles[i] == kOwn || watch.roles[i] == kKept) continue;
      if (!shares_memory(target.unsafeGetTensorImpl(), watch.tensors[i])) continue;
      watch.writes[i] |= name != "aten::embedding_renorm_"sv;
      refused |= watch.roles[i] == kRefused;
    }
    if (!refused && watch.journal && watch.journal->is_old(target)) {
      note_old_write(watch, op, target);
    }
    return false;
  });
  TORCH_CHECK(!refused, name, " writes to a tensor of the model or of the batch");
}

// The schemas of the norms do not say that they update their running statistics.
bool updates_statistics(const c10::FunctionSchema& schema, std::span<const IValue> values) {
  for (const char* mode : {"training", "use_input_stats"}) {
    if (const auto index = schema.argumentIndexWithName(mode)) return values[*index].toBool();
  }
  return schema.name().find("_stats") != std::string::npos;
}

// `target.data = source`
void note_assignment(Watch& watch, const c10::OperatorHandle& op, const Tensor& target,
                     const Tensor& source) {
  const Tensor before = innermost_value(target), after = innermost_value(source);
  if (!is_same_view(before, after)) note_write(watch, op, target);
  // PyTorch would give the plain tensor a wrapper's dispatch keys, and crash at its next use.
  if (before.is_same(target) && !after.is_same(source)) {
    watch.errors = true;
    TORCH_CHECK(false, "a transformed tensor cannot be assigned to .data");
  }
}

void note_writes(Watch& watch, const c10::OperatorHandle& op, std::span<const IValue> values) {
  const auto& schema = op.schema();
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& argument = schema.arguments()[i];
    const bool statistic =
        argument.name() == "running_mean"sv || argument.name() == "running_var"sv;
    if ((argument.alias_info() && argument.alias_info()->isWrite()) ||
        (statistic && updates_statistics(schema, values))) {
      note_write(watch, op, values[i]);
    }
  }
  // This is the one operator that an assignment to .data calls.
  if (schema.name() == "aten::_has_compatible_shallow_copy_type"sv) {
    note_assignment(watch, op, values[0].toTensor(), values[1].toTensor());
  }
}

void note_arguments(Watch& watch, std::span<const IValue> values) {
  for (const auto& value : values) {
    if (value.isGenerator()) tell_python("batchrules::_met_generator", {value});
  }
  any_tensor(values, [&](const Tensor& tensor) {
    watch.narrow |= at::isReducedFloatingType(tensor.scalar_type());
    watch.read_kept |= !watch.kept.empty() && watch.kept.contains(memory_of(tensor));
    if (watch.reports_leaves && tensor.requires_grad() && tensor.is_leaf() &&
        grad_level(tensor) == 0) {
      tell_python("batchrules::_met_leaf", {tensor});
    }
    return false;
  });
}

// Such noise is drawn inside a kernel, where it cannot be repeated. Tells whether there is any.
bool switch_off_noise(const c10::OperatorHandle& op, std::span<IValue> values) {
  const std::string& name = op.schema().name();
  bool found = false;
  for (size_t i = 0; i < values.size(); ++i) {
    const std::string& argument = op.schema().arguments()[i].name();
    const bool rate = argument == "dropout" || argument == "dropout_p" ||
                      (argument == "p" && name.find("dropout") != std::string::npos);
    if (rate && values[i].isDouble()) {
      values[i] = 0.0, found = true;
    } else if (argument == "training" && name.starts_with("aten::rrelu")) {
      values[i] = false, found = true;
    }
  }
  return found;
}

// With the samples first, if they differ.
void report_draw(const Tensor& result) {
  const Dims levels = levels_by_dim(result);
  const int64_t dim = std::ranges::max_element(levels) - levels.begin();
  without_transforms([&] {
    const Tensor value = innermost_value(result).variable_data();
    tell_python("batchrules::_met_draw",
                {batch_levels(result) == 0 ? value.unsqueeze(0) : value.movedim(dim, 0)});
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
  explicit FallbackListener(Watch& watch) : watch_(watch) {}

  void process(const c10::Warning& warning) override {
    constexpr std::string_view kLead = "not yet implemented the batching rule for ";
    const std::string& text = warning.msg();
    const size_t found = text.find(kLead), start = found + kLead.size();
    if (found == std::string::npos) return before_->process(warning);
    watch_.loops.push_back(text.substr(start, text.find(". ", start) - start));
  }

 private:
  Watch& watch_;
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

void call_under_vmap(Watch& watch, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     Stack* stack) {
  const auto values = std::span<const IValue>(*stack).last(op.schema().arguments().size());
  const Stack arguments(values.begin(), values.end());
  FallbackListener listener(watch);
  std::optional<CustomFallback> quiet;
  if (CustomFallback::awaits(op, values)) {
    quiet.emplace();
    watch.loops.push_back(c10::toString(op.operator_name()));
  }
  try {
    op.redispatchBoxed(keys, stack);
  } catch (const c10::Error&) {
    watch.errors |= !raises_for_every_sample(op, arguments, watch.level);
    throw;
  } catch (...) {
    // From Python. In a backward pass, that is how a checkpoint ends its recomputation.
    watch.errors |= torch::autograd::get_current_graph_task_id() == -1;
    throw;
  }
}

void watch_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard outermost_only(kWatchKey);
  const auto below = keys & kBelowWatch;
  if (!current_watch) return op.redispatchBoxed(below, stack);  // On a thread that inherits keys.

  Watch& watch = *current_watch;
  const auto& schema = op.schema();
  const auto values = std::span(*stack).last(schema.arguments().size());
  ++watch.operators;
  note_writes(watch, op, values);
  note_arguments(watch, values);
  const bool draws = watch.reports_draws && !switch_off_noise(op, values) &&
                     op.hasTag(at::Tag::nondeterministic_seeded);

  // A result may be a view of an argument, whatever the schema says. But what torch.tensor lifts is
  // new, unlike the memory of a NumPy array, which cannot be resized.
  c10::SmallVector<const c10::StorageImpl*, 8> given;
  if (watch.journal) {
    const bool lifts = schema.name() == "aten::lift_fresh"sv;
    any_tensor(values, [&](const Tensor& each) {
      const auto* memory = memory_of(each);
      if (!(lifts && memory && memory->resizable())) given.push_back(memory);
      return false;
    });
  }

  watch.level == 0 ? op.redispatchBoxed(below, stack) : call_under_vmap(watch, op, below, stack);

  if (!watch.journal && !draws) return;
  any_tensor(std::span<const IValue>(*stack).last(schema.returns().size()),
             [&](const Tensor& each) {
               if (const auto* memory = memory_of(each);
                   watch.journal && std::ranges::find(given, memory) == given.end()) {
                 watch.journal->note_new(memory);
               }
               if (draws) report_draw(each);
               return false;
             });
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&watch_call>());
}

// Starts to watch this thread. There is a letter in `roles` for each tensor, which the caller
// keeps.
extern "C" C10_EXPORT void batchrules_watch_begin(const c10::TensorImpl* const* tensors,
                                                  const char* roles, int64_t level, bool leaves,
                                                  bool draws, bool isolates) {
  auto watch = std::make_unique<Watch>();
  watch->roles = roles;
  watch->tensors.assign(tensors, tensors + watch->roles.size());
  watch->level = level;
  watch->reports_leaves = leaves;
  watch->reports_draws = draws;
  if (isolates) watch->journal.emplace();
  for (size_t i = 0; isolates && i < watch->tensors.size(); ++i) {
    if (roles[i] == kRefused || !tensors[i]->has_storage()) continue;
    const auto* memory = tensors[i]->unsafe_storage().unsafeGetStorageImpl();
    roles[i] == kKept ? void(watch->kept.insert(memory)) : watch->journal->note_new(memory);
  }
  watch->outer = std::move(current_watch);
  current_watch = std::move(watch);
  c10::impl::tls_set_dispatch_key_included(kWatchKey, true);
}

// What it has seen so far, in JSON. The names of operators need no escapes.
extern "C" C10_EXPORT const char* batchrules_watch_report() {
  thread_local std::string text;
  const Watch& watch = *current_watch;
  const auto flag = [](bool value) { return value ? "true" : "false"; };
  std::string writes, loops;
  for (const auto& [index, changes] : watch.writes) {
    writes += c10::str(writes.empty() ? "[" : ",[", index, ",", flag(changes), "]");
  }
  for (const auto& name : watch.loops) loops += (loops.empty() ? "\"" : ",\"") + name + "\"";
  text = R"({"writes":[)" + writes + R"(],"loops":[)" + loops + R"(],"operators":)" +
         std::to_string(watch.operators) + R"(,"errors":)" + flag(watch.errors) + R"(,"narrow":)" +
         flag(watch.narrow) + R"(,"read_kept":)" + flag(watch.read_kept) + R"(,"will_undo":)" +
         flag(watch.journal && !watch.journal->empty()) + "}";
  return text.c_str();
}

// Goes back to the earlier watch, if any. Returns null, or why a write could not be undone.
extern "C" C10_EXPORT const char* batchrules_watch_end() {
  const std::unique_ptr<Watch> watch = std::move(current_watch);
  current_watch = std::move(watch->outer);
  c10::impl::tls_set_dispatch_key_included(kWatchKey, current_watch != nullptr);
  if (!watch->journal || watch->journal->empty()) return nullptr;
  try {
    without_transforms([&] { watch->journal->undo(); });
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string failure;
    return (failure = error.what()).c_str();
  }
}

}  // namespace batchrules
