#include "batchrules/layers/bilinear_layer.h"

namespace batchrules {
namespace {

// The layer's operators, with the options of the call that is being differentiated.
struct Calls {
  template <class... Args>
  Stack with_options(const Args&... tensors) const {
    Stack arguments = adapter::to_stack(tensors...);
    const size_t count = layer.forward.schema().arguments().size() - kFields<Affine> - 1;
    arguments.insert(arguments.end(), saved.options.begin(), saved.options.begin() + count);
    return arguments;
  }

  // The change of the output, which is `like`, along a change of the inputs.
  Tensor push(const Tensor& x, const Tensor& weight, const Affine<>& change,
              const Tensor& like) const {
    const auto forward = [&](const Affine<>& inputs) {
      return layer.forward.call(with_options(inputs), saved.in_lanes)[0];
    };
    if (change.x.defined()) {
      return sum_of(forward({change.x, weight, change.bias}),
                    change.weight.defined() ? forward({x, change.weight}) : Tensor());
    }
    if (change.weight.defined()) return forward({x, change.weight, change.bias});
    if (!change.bias.defined()) return {};
    Shape sizes(like.dim(), 1), all = like.sym_sizes().vec();
    if (saved.in_lanes)
      all[0] = count_lanes({change.bias, like}), sizes[0] = change.bias.sym_size(0);
    sizes[layer.channels < 0 ? like.dim() + layer.channels : layer.channels + saved.in_lanes] =
        change.bias.sym_size(-1);
    return change.bias.reshape_symint(sizes).expand_symint(all).clone(at::MemoryFormat::Contiguous);
  }

  Affine<> pull(const Pullback<>& tensors, Affine<bool> wanted, bool pools = false) const {
    if (mask_of(wanted) == 0 || !tensors.grad.defined()) return {};
    Stack arguments = with_options(tensors);
    arguments.emplace_back(mask_of(wanted));
    return named<Affine>(saved.pooled(layer.backward, layer.rows, std::move(arguments), pools));
  }

  // The changes of the gradients of x and the weight, each along a change of the other.
  Affine<> cross(const Pullback<>& at, const Tensor& dx, const Tensor& dweight, Affine<bool> wanted,
                 bool pools) const {
    return {
        pull({at.grad, at.x, dweight}, {.x = wanted.x && dweight.defined()}).x,
        pull({at.grad, dx, at.weight}, {.weight = wanted.weight && dx.defined()}, pools).weight};
  }

  const BilinearLayer& layer;
  const Context& saved;
};

}  // namespace

Output<> BilinearLayer::tangent(const Saved<Affine>& saved) const {
  return {Calls{*this, saved}.push(saved.inputs.x, saved.inputs.weight, saved.tangents,
                                   saved.outputs.y)};
}

Pullback<> BilinearLayer::backward_derivative(const Saved<Pullback, Affine>& saved) const {
  const Calls calls{*this, saved};
  const auto& [grad, x, weight] = saved.inputs;
  const Affine<> crossed =
      calls.cross(saved.inputs, saved.grads.x, saved.grads.weight,
                  {saved.needs.x, saved.needs.weight}, saved.shares_parameters(rows.inputs));
  return {saved.needs.grad ? calls.push(x, weight, saved.grads, grad) : Tensor(), crossed.x,
          crossed.weight};
}

Affine<> BilinearLayer::backward_tangent(const Saved<Pullback, Affine>& saved) const {
  const Calls calls{*this, saved};
  const auto wanted = saved.option<Affine<bool>>("wanted");
  const Affine<> direct =
      calls.pull({saved.tangents.grad, saved.inputs.x, saved.inputs.weight}, wanted);
  const Affine<> crossed =
      calls.cross(saved.inputs, saved.tangents.x, saved.tangents.weight, wanted, false);
  return {sum_of(direct.x, crossed.x), sum_of(direct.weight, crossed.weight), direct.bias};
}

}  // namespace batchrules
