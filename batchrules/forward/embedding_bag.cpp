#include "batchrules/core/indices.h"
#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"

namespace batchrules {
namespace {

constexpr int64_t kSum = 0, kMax = 2;

// offsets [B or 1, bags]. Those of one sample must not reach into the next one's indices.
void check_offsets(const Tensor& offsets, const SymInt& count) {
  const Tensor first = offsets.slice(1, 0, 1);
  const Tensor ends = at::cat({offsets.slice(1, 1), at::full_like(first, count)}, 1);
  require_all((first == 0).logical_and(offsets <= ends),
              "offsets must start at 0, never fall, and not exceed the number of indices");
}

// The CPU's vectorised sum stops at the last offset. All other kernels put what follows it into the
// last bag.
bool stops_at_last_offset(const Batched& weight, int64_t mode, int64_t padding) {
  return mode == kSum && padding < 0 && weight.value.is_cpu() && weight.dtype() != at::kDouble;
}

// indices [B, n] and offsets [B, bags] become one list of B * bags bags.
// -> the bags [B, bags, D], each index's bag, each bag's size, and the row of each maximum.
std::tuple<Batched, Batched, Batched, Batched> embedding_bag(
    const Batched& weight, const Batched& indices, const Batched& offsets, bool scale_by_frequency,
    int64_t mode, bool sparse, const Batched& scales, bool include_last, int64_t padding) {
  RULE_EXPECT(weight.dim() == 2 && indices.dim() == 1 && offsets.dim() == 1,
              "the table must have two dimensions, and the indices and offsets one");
  RULE_EXPECT(is_index(indices.dtype()) && is_index(offsets.dtype()),
              "the indices and offsets must be int32 or int64");
  RULE_EXPECT(!scales.defined() || scales.sizes() == indices.sizes(),
              "per_sample_weights must have the indices' shape");
  RULE_EXPECT(!include_last || offsets.size(0) > 0, "the last offset is missing");
  const SymInt batch = batch_size(), count = indices.size(0), rows = weight.size(0);
  const SymInt bags = offsets.size(0) - (include_last ? 1 : 0);

  Tensor starts = offsets.lanes();
  check_offsets(starts, count);
  // Otherwise the last offset opens one more bag in each sample, which is dropped.
  if (include_last && !stops_at_last_offset(weight, mode, padding)) {
    starts = starts.narrow_symint(1, 0, bags);
  }
  const SymInt slots = starts.sym_size(1);
  starts = starts + lane_starts(batch, count, starts);

  // Frequencies are counted within a sample only if each has rows of its own.
  const bool stacked = weight.batched() || (scale_by_frequency && may_get_gradient(weight.value));
  Tensor ids = indices.expanded();
  if (stacked) {
    const Tensor folded = fold_indices(ids, batch, rows);
    ids = padding < 0 ? folded : at::where(ids == padding, padding, folded);
  }
  // Without bags no index is read, and the kernel does not expect any.
  const auto flat = [&](const Tensor& all) {
    if (!all.defined()) return all;
    return slots == 0 ? all.flatten().narrow(0, 0, 0) : all.flatten().contiguous();
  };
  const auto [sums, bag_of, sizes, maxima] = at::_embedding_bag(
      stacked ? weight.folded() : weight.value, flat(ids), starts.flatten(), scale_by_frequency,
      mode, sparse && !stacked, flat(scales.expanded()), false, padding);

  const auto by_bag = [&](const Tensor& folded) {
    const Tensor all = folded.unflatten_symint(0, {batch, slots});
    return slots == bags ? all : all.narrow_symint(1, 0, bags).contiguous();
  };
  // Kernels leave out the by-products that their derivative can do without.
  const Batched bag_sizes = Batched::first(by_bag(sizes));
  return {Batched::first(by_bag(sums)),
          bag_of.sym_numel() == 0 ? Batched::shared(bag_of)
                                  : Batched::unfolded(bag_of.remainder(slots)),
          bag_sizes,
          mode != kMax ? bag_sizes
          : stacked    ? Batched::first(by_bag(maxima).remainder(rows))
                       : Batched::first(by_bag(maxima))};
}

}  // namespace

RULES(rules) {
  rules.composite({"embedding_bag", "embedding_bag.padding_idx"});
  // A batched table does not show whether a level below wants its gradient.
  rules.add<embedding_bag>("_embedding_bag", "_embedding_bag_forward_only");
}

}  // namespace batchrules
