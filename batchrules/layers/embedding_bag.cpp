#include "batchrules/core/given_indices.h"
#include "batchrules/core/indices.h"
#include "batchrules/core/rules.h"
#include "batchrules/layers/embedding.h"

namespace batchrules {
namespace {

constexpr int64_t kSum = 0, kMean = 1, kMax = 2;

// offsets [B or 1, bags]. Those of one sample must not reach into the next one's indices.
void check_offsets(const Tensor& offsets, const SymInt& count) {
  const Tensor first = offsets.slice(1, 0, 1);
  Tensor valid = first == 0;
  if (offsets.sym_size(1) > 1) {
    const Tensor ends = at::constant_pad_nd(offsets.slice(1, 1), {0, 1}, count);
    valid = valid.logical_and(offsets <= ends);
  }
  require_all(valid, "offsets must start at 0, never fall, and not exceed the number of indices");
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

// grad [bags, D] -> [rows, D].
Tensor bag_dense_backward(const Tensor& grad, const Tensor& indices, const Tensor& bag_of,
                          const Tensor& bag_sizes, const Tensor& maxima, const SymInt& rows,
                          bool scale_by_frequency, int64_t mode, Tensor scales, int64_t padding) {
  RULE_CHECK(grad.dim() == 2 && indices.dim() == 1 && rows >= 0,
             "the gradient must have two dimensions, and the indices one");
  RULE_CHECK(grad.is_floating_point(), "the gradient must be floating-point");
  RULE_CHECK(mode == kSum || mode == kMean || mode == kMax, "the mode is unknown");
  const SymInt bags = grad.sym_size(0);
  RULE_CHECK(mode == kSum || (bag_sizes.dim() == 1 && bag_sizes.sym_size(0) >= bags),
             "each bag must have one size");
  const auto sizes = [&] { return bag_sizes.narrow_symint(0, 0, bags).unsqueeze(1); };
  if (mode == kMax) {
    RULE_CHECK(
        maxima.dim() == 2 && maxima.sym_size(0) >= bags && maxima.sym_size(1) == grad.sym_size(1),
        "each element of the gradient must have the index of its maximum");
    const Tensor filled = sizes() > 0;
    const Tensor to = Batched::unwrap(maxima.to(at::kLong) * filled).expanded();
    const Tensor addends = Batched::unwrap(at::where(filled, grad, 0)).expanded();
    const Tensor zeros =
        at::zeros({}, grad.options()).expand_symint({batch_size(), rows, grad.sym_size(1)});
    return Batched::first(zeros.scatter_add(1, to, addends)).wrap();
  }
  RULE_CHECK(is_index(indices.scalar_type()) && is_index(bag_of.scalar_type()),
             "the indices and their bags must be int32 or int64");
  RULE_CHECK(bag_of.sym_sizes() == indices.sym_sizes() &&
                 (!scales.defined() || scales.sym_sizes() == indices.sym_sizes()),
             "each index must have one bag and one weight");
  if (!indices_are_trusted()) require_indices(indices, 0, rows);
  if (scale_by_frequency) scales = over_frequencies(scales, indices, grad.scalar_type());
  const Tensor addends = mode == kMean ? grad / sizes().clamp_min(1) : grad;
  return table_gradient(addends, indices, bag_of, scales, rows, padding);
}

// The forward kernel may have left out each index's bag.
Tensor find_bags(const Tensor& indices, const Tensor& offsets, const Tensor& bag_of) {
  RULE_CHECK(
      is_index(indices.scalar_type()) && offsets.dim() == 1 && is_index(offsets.scalar_type()),
      "the indices and the offsets must be int32 or int64, and the offsets of one dimension");
  if (bag_of.sym_numel() != 0) return bag_of;
  if (!indices_are_trusted()) require_indices(offsets, 0, indices.sym_numel() + 1);
  const Batched starts = Batched::unwrap(offsets);
  Tensor places = at::arange(indices.sym_numel(), offsets.options());
  if (starts.batched()) places = Batched::shared(places).expanded().contiguous();
  return starts.like(at::searchsorted(starts.batch_first().contiguous(), places, false, true) - 1)
      .wrap();
}

Tensor bag_backward(const Tensor& grad, const Tensor& indices, const Tensor& offsets,
                    const Tensor& bag_of, const Tensor& bag_sizes, const Tensor& maxima,
                    const SymInt& rows, bool scale_by_frequency, int64_t mode, bool /*sparse*/,
                    const Tensor& scales, int64_t padding) {
  return bag_dense_backward(grad, indices, find_bags(indices, offsets, bag_of), bag_sizes, maxima,
                            rows, scale_by_frequency, mode, scales, padding);
}

// -> [n]: the product of each index's row with its bag's gradient.
Tensor bag_scales_backward(const Tensor& grad, const Tensor& weight, const Tensor& indices,
                           const Tensor& offsets, const Tensor& bag_of, int64_t mode,
                           int64_t padding) {
  RULE_EXPECT(mode == kSum && indices.dim() == 1,
              "per_sample_weights need the mode \"sum\", and indices of one dimension");
  RULE_CHECK(grad.dim() == 2 && weight.dim() == 2 && grad.sym_size(1) == weight.sym_size(1),
             "the gradient and the table must be matrices of one width");
  RULE_EXPECT(grad.scalar_type() == weight.scalar_type(), "the dtypes must agree");
  if (grad.sym_size(0) == 0) return at::zeros_symint(indices.sym_sizes(), grad.options());
  const Tensor bags = find_bags(indices, offsets, bag_of);
  const Tensor counts = in_range(bags, grad.sym_size(0)).logical_and(indices != padding);
  const Tensor products = at::embedding(grad, bags * counts) * at::embedding(weight, indices);
  return at::where(counts, products.sum(-1), 0);
}

}  // namespace

RULES(rules) {
  rules.composite({"embedding_bag", "embedding_bag.padding_idx"});
  // A batched table does not show whether a level below wants its gradient.
  rules.add<embedding_bag>("_embedding_bag", "_embedding_bag_forward_only");
  rules.decompose<bag_backward>("_embedding_bag_backward");
  rules.decompose<bag_dense_backward>("_embedding_bag_dense_backward");
  rules.decompose<bag_scales_backward>("_embedding_bag_per_sample_weights_backward");
}

}  // namespace batchrules
