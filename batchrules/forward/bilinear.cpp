#include <ATen/WrapDimUtilsMulti.h>

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// The einsum subscripts of the `rank` dimensions that are not among `absent`.
std::string subscripts(const Dims& absent, int64_t rank) {
  const auto skipped = at::dim_list_to_bitset(absent, rank);
  std::string letters;
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (!skipped[dim]) letters += static_cast<char>('a' + dim);
  }
  return letters;
}

// The product of three tensors, each unsqueezed at its `expand` dimensions, summed over `summed`.
// Its derivatives are calls of the same operator.
Tensor trilinear(const Tensor& a, const Tensor& b, const Tensor& c, const Dims& expand_a,
                 const Dims& expand_b, const Dims& expand_c, const Dims& summed) {
  const int64_t rank = a.dim() + std::ssize(expand_a);
  RULE_CHECK(rank <= 26, "expected at most 26 dimensions");
  const std::string inputs = subscripts(expand_a, rank) + "," + subscripts(expand_b, rank) + "," +
                             subscripts(expand_c, rank);
  const std::string kept = subscripts(summed, rank);
  std::string output = kept;
  std::erase_if(output, [&](char dim) { return inputs.find(dim) == std::string::npos; });
  Tensor result = at::einsum(inputs + "->" + output, {a, b, c});
  for (int64_t dim = 0; dim < std::ssize(kept); ++dim) {
    if (output.find(kept[dim]) == std::string::npos) result = result.unsqueeze(dim);
  }
  return result;
}

}  // namespace

RULES(rules) {
  rules.composite({"bilinear"});
  rules.decompose<trilinear>("_trilinear");
}

}  // namespace batchrules
