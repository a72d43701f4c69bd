// PyTorch's definition copies each sequence into a new tensor, which all samples would share.
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// Sequences [L_i, *] -> [N, max L, *] or [max L, N, *]
std::optional<Tensor> pad_sequence(const Tensors& sequences, bool batch_first, double padding,
                                   const std::string& side) {
  if (std::ranges::none_of(sequences, batch_levels)) return std::nullopt;
  RULE_EXPECT(side == "left" || side == "right", "padding_side must be left or right");
  SymInt longest = 0;
  for (const auto& sequence : sequences) longest = longest.max(sequence.sym_size(0));
  const Tensor& first = sequences[0];
  Tensors rows;
  for (const auto& sequence : sequences) {
    const SymInt length = sequence.sym_size(0);
    const Shape shape = concat({length}, first.sym_sizes().slice(1));
    Shape pads(2 * first.dim(), 0);
    pads[pads.size() - (side == "left" ? 2 : 1)] = longest - length;
    rows.push_back(at::constant_pad_nd_symint(
        cast(sequence, first.scalar_type()).expand_symint(shape), pads, padding));
  }
  return at::stack(rows, batch_first ? 0 : 1);
}

}  // namespace

RULES(rules) { rules.rewrite<pad_sequence>("pad_sequence"); }

}  // namespace batchrules
