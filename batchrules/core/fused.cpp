#include "batchrules/core/fused.h"

#include <torch/library.h>

#include "batchrules/core/empty_batch.h"
#include "batchrules/core/fused_autograd.h"
#include "batchrules/core/modes.h"

namespace batchrules {
namespace {

using c10::DispatchKey;

std::vector<Fused*>& all_operators() {
  static std::vector<Fused*> operators;
  return operators;
}

struct HandlerKernel final : c10::OperatorKernel {
  HandlerKernel(std::function<void(Call&)> handler, const c10::SafeKernelFunction* replaced)
      : handler(std::move(handler)), replaced(replaced) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    Call call(op, keys, *stack, replaced);
    handler(call);
  }
  std::function<void(Call&)> handler;
  const c10::SafeKernelFunction* replaced;
};

Tensors tensors_of(std::span<const IValue> values) {
  Tensors tensors;
  for (const auto& value : values) tensors.push_back(adapter::from_value<Tensor>(value));
  return tensors;
}

// Set while the runner traces a step for the compiler, which is to call our kernels as they are.
thread_local bool tracer_keeps_kernels = false;

bool may_run_kernel(const Fused::Definition& definition, std::span<const IValue> arguments) {
  const auto unfit = [](const Tensor& tensor) {
    return !tensor.is_cpu() || tensor.sym_numel() == 0;
  };
  return definition.kernel && !mode_on(Mode::kPortable) && !any_tensor(arguments, unfit);
}

void finish(Call& call, const Tensors& results) { call.finish({results.begin(), results.end()}); }

}  // namespace

SymInt count_lanes(at::TensorList tensors) {
  for (const auto& tensor : tensors) {
    if (tensor.defined() && tensor.sym_size(0) != 1) return tensor.sym_size(0);
  }
  return 1;
}

Tensor expand_lanes(const Tensor& tensor, const SymInt& lanes) {
  if (!tensor.defined() || tensor.sym_size(0) == lanes) return tensor;
  return tensor.expand_symint(concat({lanes}, tensor.sym_sizes().slice(1)));
}

Tensor one_lane(const Tensor& tensor) { return tensor.defined() ? tensor.squeeze(0) : tensor; }

Tensor sum_of(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() ? a + b : a.defined() ? a : b;
}

size_t Context::option_index(const char* name) const {
  return forward.schema().argumentIndexWithName(name).value() - forward.tensor_count();
}

bool Context::shares_parameters(const Dims& marks) const {
  bool shares = in_lanes;
  for (size_t i = 0; i < input_list.size(); ++i)
    shares &= marks[i] != Rows::kParameter || has(shared, i);
  return shares;
}

Tensors Context::pooled(const Fused& op, const Rows& rows, Stack arguments, bool pools) const {
  if (!pools) return op.call(std::move(arguments), in_lanes);
  const Tensors tensors = tensors_of(std::span(arguments).first(op.tensor_count()));
  const SymInt lanes = count_lanes(tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const int64_t dim = rows.inputs[i];
    if (!tensors[i].defined()) continue;
    if (dim == Rows::kParameter) {
      arguments[i] = tensors[i].squeeze(0);
    } else {
      const Tensor all = expand_lanes(tensors[i], lanes);
      arguments[i] = dim == Rows::kAnyLeading ? all : all.movedim(0, dim).flatten(dim, dim + 1);
    }
  }
  Tensors results = op.call(std::move(arguments), false);
  for (size_t i = 0; i < results.size(); ++i) {
    const int64_t dim = rows.outputs[i];
    Tensor& result = results[i];
    if (!result.defined() || dim == Rows::kAnyLeading) continue;
    result =
        dim == Rows::kParameter
            ? result.unsqueeze(0)
            : result.unflatten_symint(dim, {lanes, result.sym_size(dim) / lanes}).movedim(dim, 0);
  }
  return results;
}

Fused::Fused(const Definition& definition) : definition_(definition) {
  all_operators().push_back(this);
}

void Fused::define_all() {
  auto* library =
      new torch::Library(torch::Library::DEF, "batchrules", std::nullopt, __FILE__, __LINE__);
  for (Fused* op : all_operators()) {
    const Definition& spec = op->definition_;
    const std::vector<std::string> results(spec.outputs, "Tensor");
    library->def(c10::str(spec.name, "(", spec.arguments, ", bool in_lanes) -> (",
                          c10::Join(", ", results), ")")
                     .c_str());
    op->handle_ = c10::Dispatcher::singleton().findSchemaOrThrow(
        c10::str("batchrules::", spec.name).c_str(), "");
    for (const auto& argument : op->handle_->schema().arguments()) {
      op->tensor_count_ += argument.type()->isSubtypeOf(*c10::OptionalType::ofTensor());
    }

    const auto on = [&](DispatchKey key, std::function<void(Call&)> handler,
                        const c10::SafeKernelFunction* replaced = nullptr) {
      auto kernel = std::make_unique<HandlerKernel>(std::move(handler), replaced);
      library->impl(
          spec.name,
          torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
    };
    on(DispatchKey::FuncTorchBatched, [op](Call& call) { op->batch(call); });
    on(DispatchKey::Autograd, [op](Call& call) { record_fused(*op, call); });
    on(DispatchKey::CompositeExplicitAutograd,
       [op](Call& call) { finish(call, op->compute(call.values())); });
    // Tracers, dispatch modes and tensor subclasses see ATen operators only.
    const auto decompose = [op](Call& call) {
      // Below functionalize there may be transforms that differentiate what it records.
      if (current_level() > 0) return finish(call, op->primitive(call.values()));
      finish(call, op->run(op->definition_.portable, call.values()));
    };
    const auto decompose_or_keep = [op, decompose](Call& call) {
      const bool keeps = tracer_keeps_kernels && may_run_kernel(op->definition_, call.values());
      keeps ? call.stock() : decompose(call);
    };
    on(DispatchKey::Functionalize, decompose);
    on(DispatchKey::Python, decompose_or_keep,
       new c10::SafeKernelFunction(
           op->handle_->getComputedKernelForDispatchKey(DispatchKey::Python)));
  }
}

extern "C" C10_EXPORT void batchrules_keep_kernels(bool keep) { tracer_keeps_kernels = keep; }

Tensors Fused::call(Stack arguments, bool in_lanes) const {
  for (size_t i = 0; i < tensor_count_; ++i) {
    if (!arguments[i].isNone() && !arguments[i].toTensor().defined()) arguments[i] = IValue();
  }
  arguments.emplace_back(in_lanes);
  // The caller has chosen the dtypes.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  handle_->callBoxed(&arguments);
  return tensors_of(arguments);
}

// Gives `function` lanes, and gives every result all of them, or none if the caller had none.
Tensors Fused::run(Function function, std::span<const IValue> arguments) const {
  if (arguments.back().toBool()) {
    Tensors results = function(arguments);
    const SymInt lanes = count_lanes(tensors_of(arguments.first(tensor_count_)));
    for (auto& result : results) {
      if (result.defined() && result.sym_size(0) != lanes)
        result = expand_lanes(result, lanes).clone();
    }
    return results;
  }
  Stack lifted;
  for (const auto& argument : arguments) {
    lifted.push_back(map_tensors(argument, [](const Tensor& each) { return each.unsqueeze(0); }));
  }
  Tensors results = function(lifted);
  for (auto& result : results) result = one_lane(result);
  return results;
}

Tensors Fused::compute(std::span<const IValue> arguments) const {
  if (may_run_kernel(definition_, arguments)) {
    if (Tensors results = run(definition_.kernel, arguments); !results.empty()) return results;
  }
  return run(definition_.portable, arguments);
}

Tensors Fused::primitive(std::span<const IValue> arguments) const {
  Tensors results;
  as_user_code([&] {
    const ModeGuard plain(Mode::kNoRewrites);  // A rewrite would lead back here.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    results = run(definition_.primitive ? definition_.primitive : definition_.portable, arguments);
    for (size_t i = definition_.differentiable; i < results.size(); ++i) {
      if (results[i].defined()) results[i] = results[i].detach();
    }
  });
  return results;
}

// [B, *S] is the lanes of a sample. [B, L, *S] of a nested vmap becomes [B * L, *S].
void Fused::batch(Call& call) const {
  const auto fold = [&] {
    const c10::impl::ExcludeDispatchKeyGuard physical(DispatchKey::FuncTorchBatched);
    const bool nested = call.values().back().toBool();
    const auto tensors = call.values().first(tensor_count_);
    const SymInt inner = nested ? count_lanes(tensors_of(tensors)) : 1;
    for (auto& argument : tensors) {
      const auto given = adapter::from_value<Batched>(argument);
      if (!given.defined() || (nested && !given.batched() && given.size(0) == 1)) continue;
      if (!nested) {
        argument = given.lanes();
        continue;
      }
      Shape all = concat({batch_size()}, given.sizes());
      all[1] = inner;
      argument = given.lanes().expand_symint(all).flatten(0, 1);
    }
    call.values().back() = true;
    call.dispatch();
    for (auto& result : call.values()) {
      const Tensor lanes = adapter::from_value<Tensor>(result);
      result = (nested ? Batched::unfolded(lanes) : Batched::first(lanes)).wrap();
    }
  };
  TORCH_CHECK(innermost_is(Transform::kVmap), call.name(), ": a tensor has escaped from its vmap");
  if (!any_tensor(call.values(), is_batched)) {
    const c10::impl::ExcludeDispatchKeyGuard pass(DispatchKey::FuncTorchBatched);
    return call.dispatch();
  }
  needs_stand_in(call) ? run_on_stand_in(call, fold) : fold();
}

}  // namespace batchrules
