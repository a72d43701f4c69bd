#include "batchrules/backward/attention.h"

#include <ATen/OpMathType.h>

#include "batchrules/core/rules.h"
#include "batchrules/forward/attention.h"
#include "batchrules/kernels/attention.h"

namespace batchrules {
namespace {

Tensors primitive(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
                  const Tensor& mask, const Tensor& output, const Tensor& logsumexp, bool causal,
                  double scale) {
  const SymInt lanes = count_lanes({grad, query, key, value, mask, output, logsumexp});
  const auto attend = [&](const Tensors& x) {
    return Tensors{Heads{x[0], x[1], x[2], mask, causal, scale}.by_formula()};
  };
  const Tensors inputs{expand_lanes(query, lanes), expand_lanes(key, lanes),
                       expand_lanes(value, lanes)};
  return pull_back(attend, inputs, {true, true, true}, {expand_lanes(grad, lanes)});
}

Tensors portable(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
                 const Tensor& mask, const Tensor& output, const Tensor& logsumexp, bool causal,
                 double scale) {
  const SymInt lanes = count_lanes({grad, query, key, value, mask, output, logsumexp});
  const Heads all = Heads{query, key, value, mask, causal, scale}.folded(lanes);
  const auto [grad_query, grad_key, grad_value] =
      at::_scaled_dot_product_flash_attention_for_cpu_backward(
          fold_heads(grad, lanes), all.query, all.key, all.value, fold_heads(output, lanes),
          fold_heads(logsumexp, lanes), 0, causal,
          mask.defined() ? std::optional(all.mask) : std::nullopt, scale);
  Tensors grads{grad_query, grad_key, grad_value};
  for (auto& each : grads) each = each.unflatten_symint(0, {lanes, query.sym_size(1)});
  return grads;
}

const Fused fused(
    {.name = "attention_backward",
     .arguments =
         "Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor output, "
         "Tensor logsumexp, bool causal, float scale",
     .outputs = 3,
     .kernel = Fused::typed<kernels::attention_backward>,
     .portable = Fused::typed<portable>,
     .primitive = Fused::typed<primitive>});

std::tuple<Tensor, Tensor, Tensor> flash_for_cpu_backward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& output, const Tensor& logsumexp, double /*dropout*/, bool causal,
    const Tensor& mask, std::optional<double> scale) {
  RULE_CHECK(query.dim() == 4, "expected inputs of shape [N, H, T, E]");
  const Heads heads{query, key, value, mask, causal, attention_scale(query, scale)};
  RULE_CHECK(heads.is_regular(),
             "the shapes or dtypes of the query, key, value and mask do not agree");
  for (const auto& each : {grad, output}) {
    RULE_CHECK(each.sym_sizes() == query.sym_sizes() && each.scalar_type() == query.scalar_type(),
               "the output and its gradient must have the query's shape and dtype");
  }
  RULE_CHECK(logsumexp.sym_sizes() == query.sym_sizes().slice(0, 3) &&
                 logsumexp.scalar_type() == at::toOpMathType(query.scalar_type()),
             "expected a logsumexp of shape [N, H, T] and at least float32");
  const Tensors grads = fused(grad, query, key, value, heads.full_rank_mask(), output, logsumexp,
                              causal, heads.scale);
  return {grads[0], grads[1], grads[2]};
}

}  // namespace

Tensors attention_derivative(const Saved& saved) {
  if (has(saved.needs, 3)) return {};  // The mask's gradient is as large as the scores anyway.
  const Tensors& in = saved.inputs;
  return saved.call(fused, saved.grads[0], in[0], in[1], in[2], in[3], saved.outputs[0],
                    saved.outputs[1], saved.options[0], saved.options[1]);
}

RULES(rules) {
  constexpr const char* kName = "_scaled_dot_product_flash_attention_for_cpu_backward";
  rules.decompose<flash_for_cpu_backward>(kName);
  rules.rewrite<flash_for_cpu_backward>(kName);  // For its derivative.
}

}  // namespace batchrules
