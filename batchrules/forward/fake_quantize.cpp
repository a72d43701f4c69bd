// The rounding of quantisation-aware training. Each operator returns the rounded values, and a
// mask of those that were in range.
#include "batchrules/core/pointwise.h"

namespace batchrules {
namespace {

using Pair = std::tuple<Batched, Batched>;

// B joins the channels.
Pair per_channel(const Batched& self, const Batched& scale, const Batched& zero_point, int64_t axis,
                 int64_t low, int64_t high) {
  RULE_EXPECT(axis >= 0 && axis < self.dim() && scale.dim() == 1 && zero_point.dim() == 1,
              "expected a vector of scales and one of zero points, for a dimension of the input");
  const auto [values, mask] = at::fake_quantize_per_channel_affine_cachemask(
      self.folded(axis), scale.folded(), zero_point.folded(), axis, low, high);
  return {Batched::unfolded(values, axis).contiguous(), Batched::unfolded(mask, axis).contiguous()};
}

// Samples with parameters of their own are the channels of one tensor.
Pair per_tensor(const Batched& self, const Batched& scale, const Batched& zero_point,
                const Batched& enabled, int64_t low, int64_t high) {
  if (!scale.batched() && !zero_point.batched() && !enabled.batched()) {
    const auto [values, mask] = at::_fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
        self.value, scale.value, zero_point.value, enabled.value, low, high);
    return {{values, self.batch_dim}, {mask, self.batch_dim}};
  }
  RULE_EXPECT(scale.numel() == 1 && zero_point.numel() == 1 && enabled.numel() == 1,
              "expected one scale and one zero point");
  const Tensor all = self.expanded();
  const auto [values, mask] = at::fake_quantize_per_channel_affine_cachemask(
      all, cast(scale.expanded().flatten(), at::kFloat),
      cast(zero_point.expanded().flatten(), at::kInt), 0, low, high);
  const Tensor off = Batched::first(enabled.expanded().flatten().eq(0)).aligned(self.dim());
  return {Batched::first(at::where(off, all, values)), Batched::first(mask | off)};
}

}  // namespace

RULES(rules) {
  pointwise(rules, {"fake_quantize_per_tensor_affine_cachemask"});
  rules.add<per_tensor>("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams");
  rules.add<per_channel>("fake_quantize_per_channel_affine_cachemask");
  rules.composite({"fake_quantize_per_tensor_affine",
                   "fake_quantize_per_tensor_affine.tensor_qparams",
                   "fake_quantize_per_channel_affine"});
}

}  // namespace batchrules
