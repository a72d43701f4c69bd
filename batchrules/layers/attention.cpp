#include "batchrules/layers/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>

#include "batchrules/kernels/attention.h"

namespace batchrules {
namespace {

Tensor widened(const Tensor& tensor) {
  return cast(tensor, at::toOpMathType(tensor.scalar_type()));
}

// [..., H / n, S, E] -> [..., H, S, E]. One head broadcasts as it is.
Tensor for_each_head(const Tensor& shared, const Tensor& query) {
  if (shared.dim() < 3 || query.dim() < 3) return shared;
  const SymInt heads = shared.sym_size(-3), wanted = query.sym_size(-3);
  return heads == 1 || heads >= wanted ? shared
                                       : shared.repeat_interleave_symint(wanted / heads, -3);
}

Tensors primitive(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                  bool causal, double scale) {
  const Heads heads{query, key, value, mask, causal, scale};
  const Tensor scores = heads.scores(), logsumexp = scores.detach().logsumexp(-1);
  Tensor output = heads.attend(at::_safe_softmax(scores, -1));
  // The kernels lay the output out as the query is, and users go on to view it.
  if (query.sym_stride(2) < query.sym_stride(3))
    output = output.transpose(2, 3).contiguous().transpose(2, 3);
  return {output, logsumexp.masked_fill(logsumexp.isneginf(), 0)};
}

Tensors portable(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                 bool causal, double scale) {
  const SymInt lanes = count_lanes({query, key, value, mask});
  const Heads all = Heads{query, key, value, mask, causal, scale}.folded(lanes);
  const auto [output, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
      all.query, all.key, all.value, 0, causal,
      mask.defined() ? std::optional(all.mask) : std::nullopt, scale);
  const Shape sizes{lanes, query.sym_size(1)};
  return {output.unflatten_symint(0, sizes), logsumexp.unflatten_symint(0, sizes)};
}

Tensors primitive_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                           const Tensor& value, const Tensor& mask, const Tensor& output,
                           const Tensor& logsumexp, bool causal, double scale) {
  const SymInt lanes = count_lanes({grad, query, key, value, mask, output, logsumexp});
  const auto attend = [&](const Tensors& x) {
    return Tensors{Heads{x[0], x[1], x[2], mask, causal, scale}.by_formula()};
  };
  const Tensors inputs{expand_lanes(query, lanes), expand_lanes(key, lanes),
                       expand_lanes(value, lanes)};
  return pull_back(attend, inputs, {true, true, true}, {expand_lanes(grad, lanes)});
}

Tensors portable_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                          const Tensor& value, const Tensor& mask, const Tensor& output,
                          const Tensor& logsumexp, bool causal, double scale) {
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

Tensors pass_on(const Tensor& query, const Tensor& key, const Tensor& value) {
  return {query.detach(), key.detach(), value.detach()};
}

Tensors find_again(const Tensor&, const Tensor&, const Tensor&, const Tensor& grad,
                   const Attention<>& in, bool causal, double scale) {
  return primitive_backward(grad, in.query, in.key, in.value, in.mask, {}, {}, causal, scale);
}

const Fused backward(
    {.name = "attention_backward",
     .arguments =
         "Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor output, "
         "Tensor logsumexp, bool causal, float scale",
     .outputs = 3,
     .kernel = Fused::typed<kernels::attention_backward>,
     .portable = Fused::typed<portable_backward>,
     .primitive = Fused::typed<primitive_backward>});

// The forward direction passes on the first three tensors, which no derivative reads.
const Fused attach(
    {.name = "attention_gradients",
     .arguments =
         "Tensor? grad_query, Tensor? grad_key, Tensor? grad_value, Tensor grad, Tensor query, "
         "Tensor key, Tensor value, Tensor? mask, bool causal, float scale",
     .outputs = 3,
     .portable = Fused::typed<pass_on>,
     .primitive = Fused::typed<find_again>,
     .keeps_inputs = [](Mask) {
       return ~mask_of(Attention<bool>{.query = true, .key = true, .value = true});
     }});

Tensors derivative(const Saved<Attention, Attended>& saved) {
  if (saved.needs.mask) return {};  // Its gradient is as large as the scores anyway.
  return saved.call(backward, saved.grads.output, saved.inputs, saved.outputs,
                    saved.option<bool>("causal"), saved.option<double>("scale"));
}

const Fused forward(
    {.name = "attention",
     .arguments = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, float scale",
     .outputs = 2,
     .differentiable = 1,
     .kernel = Fused::typed<kernels::attention>,
     .portable = Fused::typed<portable>,
     .primitive = Fused::typed<primitive>,
     .derivative = Fused::derived<derivative>,
     .keeps_outputs = mask_of(Attended<bool>{.output = true, .logsumexp = true})});

}  // namespace

Tensor Heads::scores() const {
  // With both scaled, as in PyTorch, autograd keeps neither itself.
  const double root = std::sqrt(std::abs(scale));
  Tensor scores = at::matmul(widened(query) * std::copysign(root, scale),
                             for_each_head(widened(key) * root, query).transpose(-2, -1));
  if (mask.defined()) scores = scores + mask;
  if (!causal) return scores;
  const Tensor later =
      at::ones_symint({query.sym_size(-2), key.sym_size(-2)}, query.options().dtype(at::kBool))
          .triu(1);
  return scores.masked_fill(later, -std::numeric_limits<double>::infinity());
}

Tensor Heads::attend(const Tensor& weights) const {
  return cast(at::matmul(weights, widened(for_each_head(value, query))), query.scalar_type());
}

Tensor Heads::by_formula() const { return attend(at::_safe_softmax(scores(), -1)); }

bool Heads::is_regular() const {
  const ScalarType dtype = query.scalar_type();
  if (query.dim() != 4 || key.dim() != 4 || key.sym_sizes() != value.sym_sizes() ||
      !query.is_floating_point() || query.itemsize() == 1 || key.scalar_type() != dtype ||
      value.scalar_type() != dtype || query.sym_numel() == 0 || key.sym_numel() == 0 ||
      key.sym_size(0) != query.sym_size(0) || query.sym_size(1) % key.sym_size(1) != 0 ||
      key.sym_size(3) != query.sym_size(3)) {
    return false;
  }
  return !mask.defined() ||
         ((mask.scalar_type() == dtype || mask.scalar_type() == at::kFloat) &&
          at::is_expandable_to(mask.sym_sizes(),
                               concat(query.sym_sizes().slice(0, 3), key.sym_size(2))));
}

Attended<> Heads::flash() const {
  return named<Attended>(forward(query, key, value, full_rank_mask(), causal, scale));
}

Attention<> Heads::flash_backward(const Tensor& grad, const Attended<>& results) const {
  return named<Attention>(
      backward(grad, query, key, value, full_rank_mask(), results, causal, scale));
}

Attention<> Heads::differentiable(const Tensor& grad, const Attention<>& found) const {
  return named<Attention>(attach(found.query, found.key, found.value, grad, query, key, value,
                                 full_rank_mask(), causal, scale));
}

Tensor Heads::full_rank_mask() const {
  Tensor result = query.scalar_type() == at::kDouble ? cast(mask, at::kDouble) : mask;
  while (result.defined() && result.dim() < query.dim()) result = result.unsqueeze(0);
  return result;
}

Heads Heads::folded(const SymInt& lanes) const {
  Tensor added = mask;
  if (added.defined()) {
    const bool one = added.sym_size(0) == 1 && added.sym_size(1) == 1;
    added =
        (one ? added : added.expand_symint({lanes, query.sym_size(1), -1, -1, -1})).flatten(0, 1);
  }
  return {fold_heads(query, lanes),
          fold_heads(key, lanes),
          fold_heads(value, lanes),
          added,
          causal,
          scale};
}

Tensor fold_heads(const Tensor& tensor, const SymInt& lanes) {
  const Tensor all = expand_lanes(tensor, lanes).flatten(0, 1);
  // The kernels take contiguous features for granted, and lay out results as they find the query.
  return all.sym_stride(-1) == 1 && all.sym_stride(0) != 0
             ? all
             : all.clone(at::MemoryFormat::Contiguous);
}

double attention_scale(const Tensor& query, std::optional<double> scale) {
  return scale
             ? *scale
             : 1 / std::sqrt(static_cast<double>(query.sym_size(-1).guard_int(__FILE__, __LINE__)));
}

}  // namespace batchrules
