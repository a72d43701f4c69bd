// scaled_dot_product_attention, caught above autograd since flash kernels have first derivatives
// only, and the CPU's flash operators.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>

#include "batchrules/core/devices.h"
#include "batchrules/core/result_layout.h"
#include "batchrules/core/rules.h"
#include "batchrules/layers/attention.h"

namespace batchrules {
namespace {

Tensor additive(const Tensor& mask, ScalarType dtype) {
  if (!mask.defined() || mask.scalar_type() != at::kBool) return mask;
  const Tensor hidden =
      at::full({}, -std::numeric_limits<double>::infinity(), mask.options().dtype(dtype));
  return at::where(mask, at::zeros_like(hidden), hidden);
}

// A GPU's fused kernels serve unless a transform wants more than a first derivative of the inputs.
// Their dropout can neither repeat a mask nor be split to fit the grid.
bool needs_formula(const Tensor& query, const Tensor& mask, double dropout) {
  if (count_transforms(Transform::kJvp) > 0 || count_transforms(Transform::kGrad) > 1) return true;
  if (mask.defined() && at::GradMode::is_enabled() && innermost_value(mask).requires_grad())
    return true;
  if (dropout == 0) return false;
  const SymInt item = product(query.sym_sizes().slice(1));
  return any_vmap_shares_randomness() || innermost_value(query).sym_numel() > item * kGridSide;
}

// The flash kernels take [N, H, T, E], so fewer leading dimensions are filled up and more are
// joined.
Tensor as_4d(const Tensor& tensor, const Tensor& query) {
  if (!tensor.defined() || query.dim() == 4) return tensor;
  Tensor result = tensor;
  while (result.dim() < std::max<int64_t>(query.dim(), 4)) result = result.unsqueeze(0);
  if (query.dim() < 4) return result;
  const int64_t outer = query.dim() - 3;
  return result
      .expand_symint(concat(query.sym_sizes().slice(0, outer), result.sym_sizes().slice(outer)))
      .flatten(0, outer - 1);
}

// The heads, with any leading dimensions, need no broadcasting.
bool is_plain(const Heads& h, bool grouped) {
  const int64_t rank = h.query.dim();
  if (h.key.dim() != rank || h.key.sym_sizes() != h.value.sym_sizes() || (grouped && rank < 3))
    return false;
  const int64_t outer = rank - 2 - grouped;
  const Shape scores = concat(h.query.sym_sizes().slice(0, rank - 1), h.key.sym_size(-2));
  return h.key.sym_sizes().slice(0, outer) == h.query.sym_sizes().slice(0, outer) &&
         (!h.mask.defined() ||
          (!h.causal && h.mask.dim() >= 2 && at::is_expandable_to(h.mask.sym_sizes(), scores)));
}

// Whether PyTorch's CPU flash kernel gets a query and a mask of these ranks, where 0 is no mask.
// Releases differ, so each pair is tried once. Only that kernel keeps the heads inside the rows.
bool flash_takes_ranks(int64_t rank, int64_t mask_rank) {
  constexpr int64_t kMost = 5;
  static std::atomic<int> known[kMost + 1][kMost + 1];  // 0 until tried.
  if (rank < 3 || rank > kMost || mask_rank > rank) return false;
  auto& answer = known[rank][mask_rank];
  if (answer == 0) {
    const c10::impl::ForceDispatchKeyGuard plain(c10::default_included_set,
                                                 c10::default_excluded_set);
    const Tensor x = at::zeros(Dims(rank, 2), at::kFloat).transpose(-2, -3);
    const auto mask =
        mask_rank ? std::optional(at::zeros(Dims(mask_rank, 2), at::kFloat)) : std::nullopt;
    answer = at::scaled_dot_product_attention(x, x, x, mask).is_contiguous() ? -1 : 1;
  }
  return answer > 0;
}

// Whether PyTorch gives one sample on the CPU to that kernel, and not to its formula.
bool loop_takes_flash(const Heads& h) {
  return h.query.sym_stride(-1) == 1 && h.key.sym_stride(-1) == 1 && h.value.sym_stride(-1) == 1 &&
         recording_levels(h.mask) == 0 &&
         flash_takes_ranks(h.query.dim(), h.mask.defined() ? h.mask.dim() : 0);
}

// Flash attention where the loop has the formula. That keeps only tensors of its own, so the inputs
// and the output may be overwritten.
Tensor flash_on_copies(Heads h) {
  if (recording_levels({h.query, h.key, h.value}) == 0) return h.flash().output.contiguous();
  for (Tensor* each : {&h.query, &h.key, &h.value})
    *each = each->clone(at::MemoryFormat::Contiguous);
  return h.flash().output.clone();
}

std::optional<Tensor> attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                const Tensor& mask, double dropout, bool causal,
                                std::optional<double> scale, bool grouped) {
  RULE_EXPECT(query.dim() >= 2 && key.dim() >= 2 && value.dim() >= 2,
              "expected inputs of at least 2 dimensions");
  if (query.sym_numel() == 0 || key.sym_numel() == 0 || value.sym_numel() == 0) return std::nullopt;
  if (!query.is_cpu() && !query.is_meta() && !needs_formula(query, mask, dropout))
    return std::nullopt;
  const Heads heads{query,  key,
                    value,  additive(mask, query.scalar_type()),
                    causal, attention_scale(query, scale)};

  std::optional<Heads> flat;
  if (is_plain(heads, grouped)) {
    flat = {as_4d(query, query),
            as_4d(key, query),
            as_4d(value, query),
            as_4d(heads.mask, query),
            causal,
            heads.scale};
  }
  if (!flat || !flat->is_regular() || dropout < 0) {
    Call::current().probe();
  } else if (query.is_cpu() && dropout == 0 && at::globalContext().userEnabledFlashSDP()) {
    // Beside a large mask value a logsumexp loses the log, and with it the formula's gradient.
    // PyTorch's kernel hides later keys before it scales, which needs a positive scale.
    const bool flash = loop_takes_flash(heads);
    const bool scales = !causal || heads.scale > 0;
    if (flash || (scales && (!mask.defined() || mask.scalar_type() == at::kBool))) {
      const Tensor output = flash ? flat->flash().output : flash_on_copies(*flat);
      const Tensor shaped = query.dim() == 4 ? output : output.reshape_symint(query.sym_sizes());
      return flash ? laid_out_as(shaped, query) : shaped;
    }
  }
  const Tensor weights = at::_safe_softmax(heads.scores(), -1);
  return heads.attend(dropout > 0 ? at::dropout(weights, dropout, true) : weights);
}

Attended<> flash_for_cpu(const Tensor& query, const Tensor& key, const Tensor& value,
                         double dropout, bool causal, const Tensor& mask,
                         std::optional<double> scale) {
  RULE_EXPECT(query.dim() == 4 && dropout == 0,
              "expected inputs of shape [N, H, T, E] and no dropout");
  const Heads heads{query, key, value, mask, causal, attention_scale(query, scale)};
  RULE_CHECK(heads.is_regular(),
             "the shapes or dtypes of the query, key, value and mask do not agree");
  const Attended<> results = heads.flash();
  return {laid_out_as(results.output, query), results.logsumexp};
}

Attention<> flash_for_cpu_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                                   const Tensor& value, const Tensor& output,
                                   const Tensor& logsumexp, double /*dropout*/, bool causal,
                                   const Tensor& mask, std::optional<double> scale) {
  RULE_CHECK(query.dim() == 4, "expected inputs of shape [N, H, T, E]");
  const Heads heads{query, key, value, mask, causal, attention_scale(query, scale)};
  RULE_CHECK(heads.is_regular(),
             "the shapes or dtypes of the query, key, value and mask do not agree");
  for (const auto& each : {grad, output}) {
    RULE_CHECK(each.sym_sizes() == query.sym_sizes() && each.scalar_type() == query.scalar_type(),
               "the output and its gradient must have the query's shape and dtype");
  }
  // The meta kernel of older releases makes it float32 even for float64.
  const ScalarType wide = at::toOpMathType(query.scalar_type());
  RULE_CHECK(logsumexp.sym_sizes() == query.sym_sizes().slice(0, 3) &&
                 (logsumexp.scalar_type() == wide || logsumexp.scalar_type() == at::kFloat),
             "expected a logsumexp of shape [N, H, T] and at least float32");
  return heads.flash_backward(grad, {output, cast(logsumexp, wide)});
}

}  // namespace

RULES(rules) {
  rules.rewrite<attention>("scaled_dot_product_attention");
  rules.decompose<flash_for_cpu>("_scaled_dot_product_flash_attention_for_cpu");
  constexpr const char* kName = "_scaled_dot_product_flash_attention_for_cpu_backward";
  rules.decompose<flash_for_cpu_backward>(kName);
  rules.rewrite<flash_for_cpu_backward>(kName);  // For its derivative.
}

}  // namespace batchrules
