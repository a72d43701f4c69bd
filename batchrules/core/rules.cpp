#include "batchrules/core/rules.h"

#include <torch/library.h>

#include <filesystem>
#include <map>

#include "batchrules/core/autocast.h"
#include "batchrules/core/empty_batch.h"
#include "batchrules/core/fused.h"
#include "batchrules/core/result_layout.h"
#include "batchrules/core/tangents.h"

namespace batchrules {
namespace {

using c10::DispatchKey;

struct Entry {
  Kind kind;
  Handler handler;  // Empty where PyTorch's rule is kept and only guarded.
  std::string file;
  size_t counter = 0;
  Handler sparse = nullptr;
};

struct Registry {
  std::vector<std::pair<const char*, void (*)(Rules&)>> files;
  std::map<std::pair<std::string, DispatchKey>, Entry> entries;
  std::map<std::string, Handler> sparse;
  std::map<std::string, size_t> counters;
  std::string description;
};

// Never destroyed: the dispatcher may outlive this library's statics.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

Tally& tally(size_t counter) {
  thread_local std::vector<Tally> counts(registry().counters.size());
  return counts[counter];
}

DispatchKey key_of(Kind kind) {
  if (kind == Kind::kRewrite || kind == Kind::kSparse)
    return DispatchKey::FuncTorchDynamicLayerFrontMode;
  return kind == Kind::kRandom ? DispatchKey::FuncTorchVmapMode : DispatchKey::FuncTorchBatched;
}

constexpr const char* kUnruled = "batchrules::_unruled";

bool is_aten(const std::string& name) { return name.starts_with("aten::"); }

std::optional<c10::OperatorHandle> find_operator(const std::string& name) {
  const auto dot = name.find('.');
  const auto overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  const c10::OperatorName whole(name.substr(0, dot), overload);
  auto& dispatcher = c10::Dispatcher::singleton();
  if (is_aten(name)) return dispatcher.findSchema(whole);
  // Another library may define it later, or never. The name stays registered for good.
  static auto* reserved = new std::vector<c10::RegistrationHandleRAII>;
  reserved->push_back(dispatcher.registerName(whole));
  return dispatcher.findOp(whole);
}

bool is_dense(const Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized();
}

// Nothing where the dispatcher would have skipped the key.
std::optional<c10::SafeKernelFunction> replaced_kernel(const c10::OperatorHandle& op,
                                                       DispatchKey key) {
  // The dispatcher gives out no kernel of an operator that is yet to be defined. It is the key's
  // fallback, as for any other without a rule.
  if (!op.hasSchema()) return replaced_kernel(*find_operator(kUnruled), key);
  // Of the three keys, only the one for randomness has a fallback that falls through.
  const bool skipped = op.hasKernelForDispatchKey(key) ? op.isKernelFallthroughKernel(key)
                                                       : key == key_of(Kind::kRandom);
  if (skipped) return std::nullopt;
  return op.getComputedKernelForDispatchKey(key);
}

class RuleKernel final : public c10::OperatorKernel {
 public:
  RuleKernel(const c10::OperatorHandle& op, Entry entry)
      : entry_(std::move(entry)),
        replaced_(replaced_kernel(op, key_of(entry_.kind))),
        inherits_layout_(op.hasSchema() && inherits_layout(op)),
        writes_self_(op.hasSchema() && writes_self(op)),
        convolves_(op.hasSchema() && convolves(op)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    Call call(op, keys, *stack, replaced_ ? &*replaced_ : nullptr);
    if (!enabled()) return call.stock();
    if (any_tensor(call.values(), [](const Tensor& tensor) { return !is_dense(tensor); })) {
      const bool handled = entry_.sparse && !mode_on(Mode::kNoRewrites);
      return handled ? entry_.sparse(call) : call.stock();
    }
    if (entry_.kind == Kind::kSparse) return call.stock();
    entry_.kind == Kind::kRewrite ? in_front(call) : at_vmap_level(call);
  }

 private:
  void in_front(Call& call) const {
    if (mode_on(Mode::kNoRewrites)) return call.stock();
    if (convolves_) {  // Its autocast policy is applied at the vmap level.
      call.stock();
      return unshare_new_tangent(call[0].toTensor());
    }
    if (writes_self_) unshare_tangent(call[0].toTensor());
    if (!autocast_in_front(call)) run(call);
  }

  void at_vmap_level(Call& call) const {
    if (!innermost_is(Transform::kVmap)) return call.stock();
    if (entry_.kind != Kind::kRandom && !any_tensor(call.values(), is_batched)) {
      if (!entry_.handler) return call.stock();
      const c10::impl::ExcludeDispatchKeyGuard pass(DispatchKey::FuncTorchBatched);
      return call.dispatch();
    }
    if (entry_.kind == Kind::kRandom) {
      run(call);
    } else {
      autocast_at_vmap_level(call, [&] {
        if (!needs_stand_in(call)) return run(call);
        run_on_stand_in(call, [&] { run(call); });
      });
    }
    if (inherits_layout_) separate_samples(call);
  }

  void run(Call& call) const {
    if (!entry_.handler) return call.stock();
    ++tally(entry_.counter).calls;
    c10::DispatchKeySet handled;
    if (entry_.kind == Kind::kRule || entry_.kind == Kind::kRandom) {
      handled = c10::DispatchKeySet({DispatchKey::FuncTorchBatched, key_of(entry_.kind)});
    }
    call.run(entry_.handler, handled);
    tally(entry_.counter).deferrals += call.was_deferred();
  }

  Entry entry_;
  std::optional<c10::SafeKernelFunction> replaced_;
  bool inherits_layout_, writes_self_, convolves_;
};

// PyTorch's own rules get the same care for autocast and empty batches as ours. Its decompositions
// and rewrites need only autocast, since they end in rules.
void guard_stock_rules() {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto key : {DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchBatchedDecomposition,
                         key_of(Kind::kRewrite)}) {
    const Kind kind = key == key_of(Kind::kRewrite) ? Kind::kRewrite : Kind::kRule;
    for (const auto& name : dispatcher.getRegistrationsForDispatchKey(key)) {
      const auto op = dispatcher.findSchema(name);
      if (!op || !name.name.starts_with("aten::")) continue;
      if (op->isKernelFallthroughKernel(key)) continue;
      if (key != DispatchKey::FuncTorchBatched && !has_autocast_policy(*op)) continue;
      registry().entries.try_emplace({c10::toString(name), key_of(kind)}, Entry{kind, nullptr, ""});
    }
  }
}

// Writes in place and convolutions pass in_front, for the sake of their tangents.
void guard_tangents() {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !(writes_self(*op) || convolves(*op))) continue;
    registry().entries.try_emplace({c10::toString(name), key_of(Kind::kRewrite)},
                                   Entry{Kind::kRewrite, nullptr, ""});
  }
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void Rules::handle(Kind kind, const Handler& handler, std::initializer_list<const char*> names) {
  const std::filesystem::path path(file_);
  const auto file = (path.parent_path().filename() / path.filename()).string();
  for (const std::string given : names) {
    // A name with a namespace is another library's. It is not listed, as it may never exist.
    const auto name = given.find("::") == std::string::npos ? "aten::" + given : given;
    if (!find_operator(name)) {
      registry().description += c10::str(name, "\tabsent\t", file, "\n");
      continue;
    }
    if (kind == Kind::kSparse) {
      registry().sparse.emplace(name, handler);
      continue;
    }
    auto& counters = registry().counters;
    const Entry entry{kind, handler, file,
                      counters.try_emplace(name, counters.size()).first->second};
    const auto [place, fresh] = registry().entries.try_emplace({name, key_of(kind)}, entry);
    TORCH_CHECK(fresh, name, " has a rule in both ", place->second.file, " and ", file);
    const char* label = kind == Kind::kRewrite  ? "rewrite"
                        : kind == Kind::kRandom ? "random"
                                                : "rule";
    if (is_aten(name)) registry().description += c10::str(name, "\t", label, "\t", file, "\n");
  }
}

void Rules::composite(std::initializer_list<const char*> names) {
  const auto by_definition = [](Call& call) {
    for (const auto key :
         {DispatchKey::CompositeImplicitAutograd, DispatchKey::CompositeExplicitAutograd,
          DispatchKey::CompositeExplicitAutogradNonFunctional}) {
      if (call.op().hasKernelForDispatchKey(key)) return call.dispatch_to(key);
    }
    TORCH_CHECK(false, call.name(), " has no composite definition");
  };
  handle(Kind::kDecomposition, by_definition, names);
}

RuleFile::RuleFile(const char* file, void (*define)(Rules&)) {
  registry().files.emplace_back(file, define);
}

TORCH_LIBRARY_FRAGMENT(batchrules, library) { library.def(c10::str(kUnruled, "() -> ()").c_str()); }

void install_rules() {
  static bool installed = false;
  if (std::exchange(installed, true)) return;
  // Overriding a kernel is what we are here for, and PyTorch warns of it.
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  Fused::define_all();
  for (const auto& [file, define] : registry().files) {
    Rules rules(file);
    define(rules);
  }
  guard_stock_rules();
  guard_tangents();
  for (const auto& [name, handler] : registry().sparse) {
    const Entry alone{Kind::kSparse, nullptr, ""};
    registry().entries.try_emplace({name, key_of(alone.kind)}, alone).first->second.sparse =
        handler;
  }

  std::map<std::string, torch::Library*> libraries;
  for (const auto& [place, entry] : registry().entries) {
    const auto& [name, key] = place;
    const std::string space = name.substr(0, name.find("::"));
    auto*& library = libraries[space];
    if (!library)
      library = new torch::Library(torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__);
    auto kernel = std::make_unique<RuleKernel>(*find_operator(name), entry);
    library->impl(
        name.c_str(),
        torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  }
}

const std::string& describe_rules() { return registry().description; }

Tally tally_of(const std::string& name) {
  const auto found = registry().counters.find(name);
  return found == registry().counters.end() ? Tally() : tally(found->second);
}

}  // namespace batchrules
