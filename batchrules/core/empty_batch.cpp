#include "batchrules/core/empty_batch.h"

#include <ATen/InferSize.h>
#include <c10/util/ScopeExit.h>

#include "batchrules/core/batched.h"

namespace batchrules {
namespace {

constexpr auto kBatched = c10::DispatchKey::FuncTorchBatched;

thread_local bool standing_in = false;

// Zeros suit most operators, as indices and lengths too. These refuse them.
bool needs_ones(const std::string& name) {
  for (const char* start :
       {"aten::div", "aten::floor_divide", "aten::fmod", "aten::remainder", "aten::multinomial"}) {
    if (name.starts_with(start)) return true;
  }
  return false;
}

Tensor stand_in(const Tensor& tensor, bool ones) {
  if (!is_batched(tensor)) return tensor;
  const Batched given = Batched::unwrap(tensor);
  const Shape sizes = concat({SymInt(1)}, given.sizes());
  return Batched::first(ones ? given.value.new_ones_symint(sizes)
                             : given.value.new_zeros_symint(sizes))
      .wrap();
}

// A zero that depends on every argument. Through it an outer autograd gives them zero gradients,
// where going through the stand-in could give 0 * inf.
Tensor zero_from(const Stack& arguments) {
  Tensor zero;
  any_tensor(std::span(arguments), [&](const Tensor& tensor) {
    if (!tensor.is_floating_point() && !tensor.is_complex()) return false;
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return false;
    const Tensor none = Batched::unwrap(tensor).value.unsqueeze(0).narrow(0, 0, 0);
    const Tensor term = at::real(none.sum());
    zero = zero.defined() ? zero + term : term;
    return false;
  });
  return zero;
}

Tensor without_samples(const Tensor& result, const Tensor& zero) {
  if (!is_batched(result)) return result;
  const Tensor none = Batched::unwrap(result).batch_first().detach().narrow(0, 0, 0);
  const bool linked = zero.defined() && (none.is_floating_point() || none.is_complex());
  return Batched::first(linked ? none + zero : none.clone()).wrap();
}

// A tensor that is written in place comes to depend on the other arguments, as with samples.
void link_written(const Tensor& written, const Tensor& zero) {
  if (!is_batched(written) || !zero.defined() || !zero.requires_grad()) return;
  if (written.is_floating_point() || written.is_complex())
    Batched::unwrap(written).value.add_(zero);
}

// With no elements a view can neither infer a size of -1 nor keep its strides, so one sample does.
void view_without_samples(Call& call) {
  const Tensor sample = call[0].toTensor();
  const auto sizes = at::infer_size_dv(call[1].toSymIntVector(), sample.sym_numel());
  const auto strides = at::detail::computeStride(sample.sym_sizes(), sample.sym_strides(), sizes);
  const c10::impl::ExcludeDispatchKeyGuard physical(kBatched);
  const Tensor none = Batched::unwrap(sample).batch_first();
  const Shape all = concat({SymInt(0)}, sizes);
  const bool strided = strides && batch_levels(none) == 0;  // An outer vmap restricts as_strided.
  call.finish({Batched::first(strided ? none.as_strided_symint(all, concat({SymInt(1)}, *strides))
                                      : none.view_symint(all))
                   .wrap()});
}

}  // namespace

bool needs_stand_in(const Call& call) {
  // A symbolic size is never 0: tracing specialises that case.
  if (batch_size().maybe_as_int() != 0) return false;
  // These read or change the storage's layout, which a stand-in does not have.
  const auto& name = call.schema().name();
  return !call.op().hasTag(at::Tag::inplace_view) && name != "aten::as_strided" &&
         name != "aten::_new_zeros_with_same_feature_meta";
}

bool on_stand_in() { return standing_in; }

void run_on_stand_in(Call& call, Action rule) {
  const Stack given(call.values().begin(), call.values().end());
  if (const auto& name = call.schema().name();
      name == "aten::view" || name == "aten::_reshape_alias") {
    if (call[1].isList()) return view_without_samples(call);
  }
  // Forward mode needs a view to be one, and the others fold nothing.
  if (call.schema().arguments()[0].alias_info() && !call.writes(0)) return rule();
  {
    const c10::impl::ExcludeDispatchKeyGuard physical(kBatched);
    const bool ones = needs_ones(call.schema().name());
    for (auto& argument : call.values()) {
      argument = map_tensors(argument, [&](const Tensor& each) { return stand_in(each, ones); });
    }
  }
  try {
    const bool before = std::exchange(standing_in, true);
    const auto restore = c10::make_scope_exit([&] { standing_in = before; });
    with_batch_size(1, rule);
  } catch (const c10::LinAlgError&) {  // Zeros are singular, and matrix rules fold nothing.
    call.restart(given);
    return rule();
  }
  const c10::impl::ExcludeDispatchKeyGuard physical(kBatched);
  const Tensor zero = zero_from(given);
  if (!given.empty() && call.writes(0) && call.values().size() == 1) {
    if (given[0].isTensor()) link_written(given[0].toTensor(), zero);
    return call.finish({given[0]});
  }
  for (auto& result : call.values()) {
    result = map_tensors(result, [&](const Tensor& each) { return without_samples(each, zero); });
  }
}

}  // namespace batchrules
