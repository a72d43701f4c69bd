// Sequences of unequal length: packed ones, and the nested tensors of nn.TransformerEncoder.
// Lengths decide shapes, so they are read with item(): samples must share them or be split.
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

bool is_count_list(const Tensor& counts) {
  return counts.dim() == 1 && counts.is_cpu() && counts.scalar_type() == at::kLong;
}

// The same counts, in a tensor that no transform wraps.
Tensor plain(const Tensor& counts) {
  Dims values;
  for (int64_t i = 0; i < counts.size(0); ++i) values.push_back(counts[i].item().toLong());
  Tensor result;
  without_transforms([&] { result = at::tensor(values, at::kLong); });
  return result;
}

// Both directions let PyTorch move row numbers about, and then gather the rows that these name.
// [T, N, *] or [N, T, *] -> [L, *]
std::optional<Pair> pack(const Tensor& input, const Tensor& lengths, bool batch_first) {
  if (input.dim() < 2 || input.sym_numel() == 0 || !is_count_list(lengths)) return std::nullopt;
  const auto counts = plain(lengths);
  Tensor rows, batch_sizes;
  without_transforms([&] {
    const auto numbers = at::arange(input.size(0) * input.size(1), at::kLong);
    std::tie(rows, batch_sizes) = at::_pack_padded_sequence(
        numbers.view({input.size(0), input.size(1)}), counts, batch_first);
  });
  return Pair{input.flatten(0, 1).index_select(0, rows.to(input.device())), batch_sizes};
}

// [L, *] -> [T, N, *] or [N, T, *]. Row L is the padding.
std::optional<Pair> pad(const Tensor& data, const Tensor& batch_sizes, bool batch_first,
                        const Scalar& padding, int64_t total_length) {
  if (data.dim() < 1 || !is_count_list(batch_sizes)) return std::nullopt;
  const auto counts = plain(batch_sizes);
  Tensor rows, lengths;
  without_transforms([&] {
    std::tie(rows, lengths) = at::_pad_packed_sequence(at::arange(data.size(0), at::kLong), counts,
                                                       false, data.size(0), total_length);
  });
  const auto filler =
      at::full_symint(concat({1}, data.sym_sizes().slice(1)), padding, data.options());
  const auto padded = at::cat({data, filler})
                          .index_select(0, rows.flatten().to(data.device()))
                          .unflatten(0, rows.sizes());
  return Pair{batch_first ? padded.transpose(0, 1) : padded, lengths};
}

// A graph that was recorded outside the transforms has this in it.
std::optional<Tensor> pack_backward(const Tensor& grad, const Shape& input_size,
                                    const Tensor& batch_sizes, bool batch_first) {
  if (input_size.size() < 2) return std::nullopt;
  const auto steps = input_size[batch_first].guard_int(__FILE__, __LINE__);
  const auto padded = pad(grad, batch_sizes, batch_first, 0, steps);
  if (!padded) return std::nullopt;
  RULE_CHECK(std::get<0>(*padded).sym_sizes() == c10::SymIntArrayRef(input_size),
             "input_size does not fit grad and batch_sizes");
  return std::get<0>(*padded);
}

// Whether `mask` [N, T] marks the real rows of `padded` [N, T, E].
bool is_row_mask(const Tensor& padded, const Tensor& mask) {
  return padded.dim() == 3 && mask.scalar_type() == at::kBool &&
         mask.sym_sizes() == padded.sym_sizes().slice(0, 2);
}

bool in_bare_vmap(const Tensor& padded, const Tensor& mask) {
  return !mode_on(Mode::kBranchOnValues) && (batch_levels(padded) | batch_levels(mask)) != 0;
}

// The encoder asks this before it knows whether it can nest at all, which it cannot if it needs
// gradients. A bare vmap says yes if any sample would: either that changes nothing, or nest raises.
std::optional<bool> is_left_aligned(const Tensor& padded, const Tensor& mask) {
  if (!is_row_mask(padded, mask)) return std::nullopt;
  const bool bare = in_bare_vmap(padded, mask);
  if (!bare && !mode_on(Mode::kBranchOnValues)) return std::nullopt;
  const Tensor gaps = mask.slice(1, 1).gt(mask.slice(1, 0, -1)).any();
  if (!bare) return !gaps.item().toBool();
  bool in_all = false;
  without_transforms([&] { in_all = innermost_value(gaps).all().item().toBool(); });
  return !in_all;
}

// A nested tensor of one sequence is that sequence, so a dense tensor can stand for it.
std::optional<Tensor> nest(const Tensor& padded, const Tensor& mask, bool check) {
  RULE_CHECK(!in_bare_vmap(padded, mask),
             "vmap cannot batch nested tensors. Construct nn.TransformerEncoder with "
             "enable_nested_tensor=False, or use batchrules.per_sample_grad.");
  if (!mode_on(Mode::kBranchOnValues) || !is_row_mask(padded, mask) || padded.sym_size(0) != 1)
    return std::nullopt;
  RULE_CHECK(!check || *is_left_aligned(padded, mask), "the mask must be left-aligned");
  return padded.narrow(1, 0, mask.sum().item().toLong());
}

std::optional<Tensor> unnest(const Tensor& self, double padding, std::optional<Shape> size) {
  if (!mode_on(Mode::kBranchOnValues) || self.dim() != 3 || self.sym_size(0) != 1) {
    return std::nullopt;
  }
  if (!size) return self.clone();
  RULE_CHECK(size->size() == 3, "output_size must have 3 entries");
  return at::constant_pad_nd_symint(
      self, {0, (*size)[2] - self.sym_size(2), 0, (*size)[1] - self.sym_size(1)}, padding);
}

}  // namespace

RULES(rules) {
  rules.rewrite<pack>("_pack_padded_sequence");
  rules.rewrite<pack_backward>("_pack_padded_sequence_backward");
  rules.rewrite<pad>("_pad_packed_sequence");
  rules.rewrite<is_left_aligned>("_nested_tensor_from_mask_left_aligned");
  rules.rewrite<nest>("_nested_tensor_from_mask");
  rules.rewrite<unnest>("to_padded_tensor");
}

}  // namespace batchrules
