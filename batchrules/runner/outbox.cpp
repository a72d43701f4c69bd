#include "batchrules/runner/outbox.h"

#include <torch/library.h>

#include <map>
#include <unordered_set>

namespace batchrules {
namespace {

// The plain tensor as [B or 1, ...]. A Jacobian's backward pass runs under one more vmap, over a
// sample's K outputs, and there it is [B or 1, K or 1, ...].
Tensor samples_first(const Tensor& tensor, int64_t outputs_level) {
  Dims levels = levels_by_dim(tensor);
  Tensor value = innermost_value(tensor).detach();
  const auto lead_with = [&](int64_t level) {
    const auto place = level == 0 ? levels.end() : std::ranges::find(levels, level);
    if (place == levels.end()) {
      value = value.unsqueeze(0);
    } else {
      if (place != levels.begin()) value = value.movedim(place - levels.begin(), 0);
      levels.erase(place);
    }
    levels.insert(levels.begin(), 0);
  };
  if (outputs_level != 0) lead_with(outputs_level);
  lead_with(levels.empty() ? 0 : std::ranges::max(levels));
  return value;
}

void call_python(const char* name, Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
}

// With several parameters, each tensor has the samples of one after those of the other.
void deliver(const Use& use, const Dims& parameters, bool is_only_use) {
  Stack arguments{parameters, is_only_use, use.first};
  for (const auto& each : use.tensors) arguments.push_back(each.defined() ? each : IValue());
  arguments.insert(arguments.end(), use.options.begin(), use.options.end());
  call_python(use.name, std::move(arguments));
}

bool same_kind(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.device() == b.device();
}

bool can_stack(const Use& a, const Use& b) {
  const auto alike = [](const Tensor& x, const Tensor& y) {
    return x.sizes() == y.sizes() && same_kind(x, y);
  };
  return a.whole == b.whole && a.dtype == b.dtype && std::string_view(a.name) == b.name &&
         std::ranges::equal(a.tensors, b.tensors, alike) && a.options == b.options;
}

// Divides `items`, and keeps their order within each class.
template <class Item, class Alike>
std::vector<std::vector<Item>> classes_of(std::vector<Item> items, Alike alike) {
  std::vector<std::vector<Item>> classes;
  for (auto& item : items) {
    auto own = std::ranges::find_if(classes, [&](auto& each) { return alike(each[0], item); });
    if (own == classes.end()) own = classes.emplace(own);
    own->push_back(std::move(item));
  }
  return classes;
}

// Of one backward pass. All its tensors are plain.
class Outbox {
 public:
  // What has `size` samples and at most `most` elements may wait, up to `budget` elements in all.
  Outbox(int64_t size, int64_t most, int64_t budget) : size_(size), most_(most), budget_(budget) {}

  void watch(const Tensor& factor) {
    const auto& counter = factor.unsafeGetTensorImpl()->version_counter();
    if (counter.enabled()) versions_.emplace_back(counter, counter.current_version());
  }

  bool was_overwritten() const {
    return std::ranges::any_of(
        versions_, [](const auto& each) { return each.first.current_version() != each.second; });
  }

  void add(Use use) {
    const int64_t parameter = use.parameter;
    const bool is_small = !use.whole.empty() && c10::multiply_integers(use.whole) <= most_;
    if (used_.insert(parameter).second && is_small && may_wait(use.tensors)) {
      open_.emplace(parameter, std::move(use));
      return;
    }
    release(parameter);
    deliver(use, {parameter}, false);
  }

  void finish(int64_t parameter, const Tensor& dense) {
    if (!dense.defined() && open_.contains(parameter)) {
      uses_.push_back(std::move(open_.extract(parameter).mapped()));
      for (const auto& each : uses_.back().tensors) waiting_ += each.numel();
    } else if (dense.defined() && !used_.contains(parameter) && dense.is_floating_point() &&
               dense.layout() == at::kStrided && may_wait(dense)) {
      dense_.emplace_back(parameter, dense);
      waiting_ += dense.numel();
    } else {
      release(parameter);
      call_python("batchrules::_finished", {parameter, dense.defined() ? dense : IValue()});
    }
    if (waiting_ > budget_) flush();
  }

  void flush() {
    waiting_ = 0;
    for (auto& uses : classes_of(std::exchange(uses_, {}), can_stack))
      deliver_stack(std::move(uses));
    const auto alike = [](const Dense& a, const Dense& b) { return same_kind(a.second, b.second); };
    for (auto& some : classes_of(std::exchange(dense_, {}), alike)) deliver_pack(std::move(some));
  }

  // A use whose parameter has not been finished is left to the end of the pass.
  void release_all() {
    while (!open_.empty()) release(open_.begin()->first);
  }

  std::unique_ptr<Outbox> outer;

 private:
  using Dense = std::pair<int64_t, Tensor>;

  // A tensor that the samples share stays apart, so that it is held once.
  bool may_wait(at::TensorList tensors) const {
    int64_t elements = 0;
    for (const auto& each : tensors) {
      if (!each.defined() || each.size(0) != size_ || (size_ > 1 && each.stride(0) == 0))
        return false;
      elements += each.numel();
    }
    return elements > 0 && elements <= most_;
  }

  void release(int64_t parameter) {
    if (const auto held = open_.extract(parameter)) deliver(held.mapped(), {parameter}, false);
  }

  static void deliver_stack(std::vector<Use> uses) {
    Dims parameters;
    for (const auto& use : uses) parameters.push_back(use.parameter);
    for (size_t i = 0; uses.size() > 1 && i < uses[0].tensors.size(); ++i) {
      Tensors column;
      for (auto& use : uses) column.push_back(std::move(use.tensors[i]));
      uses[0].tensors[i] = at::cat(column);
    }
    deliver(uses[0], parameters, true);
  }

  void deliver_pack(std::vector<Dense> gradients) const {
    Dims parameters;
    Tensors rows;
    for (auto& [parameter, dense] : gradients) {
      parameters.push_back(parameter);
      rows.push_back(dense.dim() == 2 ? dense : dense.reshape({size_, -1}));
    }
    call_python("batchrules::_pack", {parameters, rows.size() > 1 ? at::cat(rows, 1) : rows[0]});
  }

  const int64_t size_, most_, budget_;
  int64_t waiting_ = 0;
  std::unordered_set<int64_t> used_;
  std::map<int64_t, Use> open_;  // By the parameter, which may have further uses.
  std::vector<Use> uses_;
  std::vector<Dense> dense_;
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions_;
};

thread_local std::unique_ptr<Outbox> current;

void outside_the_run(Action action) {
  TORCH_CHECK(current, "batchrules: this graph has been rewired for another backward pass");
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  // The watch has nothing to find in our own work.
  const c10::impl::ExcludeDispatchKeyGuard unwatched(c10::DispatchKey::TESTING_ONLY_GenericMode);
  without_transforms(action);
}

int64_t outputs_level() { return innermost_is(Transform::kVmap) ? current_level() : 0; }

void flush() {
  outside_the_run([] {
    current->release_all();
    current->flush();
  });
}

}  // namespace

void send_use(Use use) {
  const int64_t level = outputs_level();
  outside_the_run([&] {
    for (auto& tensor : use.tensors) {
      if (!tensor.defined()) continue;
      current->watch(innermost_value(tensor));
      tensor = samples_first(tensor, level);
    }
    current->add(std::move(use));
  });
}

void send_rest(int64_t parameter, const Tensor& dense) {
  const int64_t level = outputs_level();
  outside_the_run(
      [&] { current->finish(parameter, dense.defined() ? samples_first(dense, level) : dense); });
}

extern "C" C10_EXPORT void batchrules_outbox_begin(int64_t size, int64_t most, int64_t budget) {
  auto outbox = std::make_unique<Outbox>(size, most, budget);
  outbox->outer = std::move(current);
  current = std::move(outbox);
}

// Drops what still waits. Tells whether the pass has written to a factor after handing it over.
extern "C" C10_EXPORT int batchrules_outbox_end() {
  const std::unique_ptr<Outbox> outbox = std::move(current);
  current = std::move(outbox->outer);
  return outbox->was_overwritten();
}

// An operator, since it calls Python. It runs in front of the transforms.
TORCH_LIBRARY_FRAGMENT(batchrules, library) {
  library.def("_flush_outbox() -> ()");
  library.impl("_flush_outbox", c10::DispatchKey::FuncTorchDynamicLayerFrontMode, flush);
}

}  // namespace batchrules
