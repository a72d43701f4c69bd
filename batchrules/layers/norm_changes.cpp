#include "batchrules/layers/norm_changes.h"

namespace batchrules {
namespace {

// Calls an operator with the options of the backward one, but for what is wanted.
Tensors call_alike(const Context& saved, const Fused& op, Stack arguments, Mask wanted) {
  if (wanted == 0) return {};
  arguments.insert(arguments.end(), saved.options.begin(), saved.options.end() - 2);
  arguments.emplace_back(wanted);
  return op.call(std::move(arguments), saved.in_lanes);
}

NormChanges<> changes_along(const Saved<NormPullback, Affine>& saved, const Fused& changes,
                            const Affine<>& change, NormChanges<bool> wanted) {
  wanted.x &= change.x.defined() || change.weight.defined();
  wanted.weight &= change.x.defined();
  // A change of the bias depends on none of these, so no later derivative may go back through them.
  NormPullback<> at = saved.inputs;
  for (Tensor* each : {&at.grad, &at.x, &at.weight}) {
    if (each->defined() && !change.x.defined() && !change.weight.defined()) *each = each->detach();
  }
  return named<NormChanges>(
      call_alike(saved, changes, adapter::to_stack(at, change), mask_of(wanted)));
}

}  // namespace

NormChanges<> changes_by_formula(const Tensor& grad, const Tensor& x, const Statistics& statistics,
                                 const Tensor& weight, const Affine<>& change, const Dims& dims,
                                 NormChanges<bool> wanted) {
  const ScalarType wide = statistics.rstd.scalar_type();
  const Tensor normal = standardise(x, statistics), seed = cast(grad, wide),
               dx = cast(change.x, wide);
  const auto projected = [&](const Tensor& each) {
    return dims.empty() ? each * statistics.rstd
                        : pull_back_standardise(each, normal, statistics, dims);
  };
  const Tensor moved = dx.defined() ? projected(dx) : dx;
  NormChanges<> results;
  if (wanted.y) {
    // The tangent of a fused multiply-add leads back to its factors, even where they have none.
    const bool apart = change.bias.defined() && !is_constant(change.bias);
    Tensor y = apart ? Tensor() : change.bias;
    if (change.weight.defined()) y = scale_and_shift(normal, change.weight, y);
    if (dx.defined()) y = scale_and_shift(moved, weight, y);
    if (!dx.defined() && !change.weight.defined()) y = sum_of(y, at::zeros_like(normal));
    if (apart) {
      // The result's tangent may be written in place, so samples must not share it.
      const bool moves = change.bias._fw_grad(0).defined();
      y = y + (moves ? change.bias * normal.new_ones({}) : change.bias);
    }
    results.y = cast(y, x.scalar_type());
  }
  if (wanted.weight) results.weight = seed * moved;
  if (!wanted.x) return results;
  Tensor sum = change.weight.defined() ? projected(seed * change.weight) : Tensor();
  if (dx.defined() && !dims.empty()) {
    const Tensor scaled = scale_and_shift(seed, weight, {}), pulled = projected(scaled);
    const auto factor = [&](const Tensor& a, const Tensor& b) {
      return (a * b).mean(dims, true) * -statistics.rstd;
    };
    const Tensor offset = centred_like(dx, statistics, dims);
    const Tensor two = at::addcmul(normal * factor(offset, pulled), moved, factor(scaled, normal));
    sum = sum_of(sum, at::addcmul(two, pulled, factor(offset, normal)));
  }
  results.x = cast(sum.defined() ? sum : at::zeros_like(normal), x.scalar_type());
  return results;
}

// Statistics have derivatives of their own only where the operator was called by name.
Tensors norm_backward_derivative(const Saved<NormPullback, Affine>& saved, const Fused& changes) {
  const auto& needs = saved.needs;
  if (needs.mean || needs.rstd) return {};
  const auto found =
      changes_along(saved, changes, saved.grads, {needs.grad, needs.x, needs.weight});
  return listed(NormPullback<>{.grad = found.y, .x = found.x, .weight = found.weight});
}

Tensors norm_backward_tangent(const Saved<NormPullback, Affine>& saved, const Fused& changes) {
  const auto& tangents = saved.tangents;
  if (tangents.mean.defined() || tangents.rstd.defined()) return {};
  const auto wanted = saved.option<Affine<bool>>("wanted");
  NormPullback<> moved = saved.inputs;
  moved.grad = tangents.grad;
  const auto direct = named<Affine>(call_alike(saved, saved.forward, adapter::to_stack(moved),
                                               moved.grad.defined() ? mask_of(wanted) : 0));
  const auto found = changes_along(saved, changes, {tangents.x, tangents.weight},
                                   {.x = wanted.x, .weight = wanted.weight});
  return {sum_of(direct.x, found.x), sum_of(direct.weight, found.weight), direct.bias};
}

}  // namespace batchrules
