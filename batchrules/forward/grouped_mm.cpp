// The matrix product of mixture-of-experts layers. `ends` [G] cuts one dimension into groups, and
// differs from sample to sample. Its derivatives are calls of the same operator.
#include <ATen/Parallel.h>
#include <ATen/TensorSubclassLikeUtils.h>

#include "batchrules/core/devices.h"
#include "batchrules/core/indices.h"
#include "batchrules/core/rules.h"
#include "batchrules/core/sample_values.h"
#include "batchrules/layers/linear.h"

namespace batchrules {
namespace {

// The kernels want the rows or the columns contiguous, and a multiple of 16 bytes apart.
Tensor with_aligned_strides(const Tensor& matrix) {
  const int64_t unit = 16 / matrix.element_size();
  const auto aligned = [&](int64_t inner, int64_t outer) {
    return matrix.sym_stride(inner) == 1 && matrix.sym_stride(outer) % unit == 0 &&
           matrix.sym_stride(outer) >= matrix.sym_size(inner).max(1);
  };
  if (aligned(-1, -2) || aligned(-2, -1)) return matrix;
  const SymInt width = matrix.sym_size(-1);
  return at::constant_pad_nd_symint(matrix.contiguous(), {0, unit - width % unit})
      .narrow_symint(-1, 0, width);
}

Tensor grouped(const Tensor& a, const Tensor& b, const Tensor& ends) {
  return at::_grouped_mm(with_aligned_strides(a), with_aligned_strides(b),
                         cast(ends, at::kInt).contiguous());
}

Batched transposed(const Batched& matrix) { return matrix.like(matrix.batch_first().mT()); }

// The groups of `length` rows in each sample. Rows past the last end belong to no group. They are
// given to the last one, so that they cannot fall to the next sample.
class Groups {
 public:
  Groups(const Batched& given, const SymInt& length)
      : length_(length), rows_(at::arange(length, given.value.options())) {
    const Tensor ends = given.expanded();
    require_all(at::constant_pad_nd(ends, {1, 0}).diff().ge(0),
                "offs must not be negative, and must not decrease");
    unused_ = rows_.ge(ends.slice(1, -1)).unsqueeze(2);
    ends_ = at::constant_pad_nd(ends.slice(1, 0, -1).clamp_max(length), {0, 1}, length);
  }

  // [B, length, *] -> [B * length, *], with zeros for those rows.
  Tensor used_rows(const Batched& matrix) const {
    return matrix.expanded().masked_fill(unused_, 0).flatten(0, 1);
  }
  // The ends of B * G groups, sample after sample.
  Tensor separate_ends() const {
    return (ends_ + at::arange(batch_size(), ends_.options()).unsqueeze(1) * length_).flatten();
  }
  // The ends of G groups, once all rows are in `merged_order`.
  Tensor merged_ends() const { return ends_.sum(0); }
  Tensor merged_order() const {
    return rows_.ge(ends_.unsqueeze(2)).sum(1).flatten().argsort(/*stable=*/true);
  }

 private:
  SymInt length_;
  Tensor rows_, unused_, ends_;
};

// Whether it has values in memory, and nothing records or traces what is done with it.
bool is_plain(const Tensor& tensor) {
  return tensor.is_cpu() && !at::isTensorSubclassLike(tensor) && !may_get_gradient(tensor) &&
         !tensor._fw_grad(0).defined();
}

// [B, M, K] x [G, K, N] with ends [B, G], in float32. Each matrix's rows are gathered, multiplied
// and put back while they are in the cache.
Tensor one_group_at_a_time(const Tensor& a, const Tensor& b, const Tensor& ends) {
  const int64_t size = a.size(0), length = a.size(1), groups = b.size(0), width = b.size(2);
  const auto given = ends.accessor<int, 2>();
  std::vector<Dims> members(groups + 1);  // The last are in no group.
  for (int64_t sample = 0; sample < size; ++sample) {
    for (int64_t group = 0, row = 0; group <= groups; ++group) {
      const int64_t end = group == groups ? length : given[sample][group];
      RULE_CHECK(group == groups || end >= (group ? given[sample][group - 1] : 0),
                 "offs must not be negative, and must not decrease");
      for (; row < std::min(end, length); ++row) members[group].push_back(sample * length + row);
    }
  }
  const Tensor rows = a.flatten(0, 1), result = at::empty({size * length, width}, a.options());
  float* const out = result.data_ptr<float>();
  for (const int64_t row : members.back()) std::fill_n(out + row * width, width, 0.f);
  for (int64_t group = 0; group < groups; ++group) {
    Dims& places = members[group];
    if (places.empty()) continue;
    const Tensor index = at::from_blob(places.data(), {std::ssize(places)}, at::kLong);
    const Tensor product =
        fastest_product(rows.index_select(0, index).unsqueeze(0), b.narrow(0, group, 1), {})
            .contiguous();
    const float* const in = product.const_data_ptr<float>();
    at::parallel_for(0, std::ssize(places), 32768 / width + 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        std::copy_n(in + i * width, width, out + places[i] * width);
    });
  }
  return result;
}

// [M, K] x [G, K, N] -> [M, N]. Shared weights are not copied: the rows are sorted to meet them.
Batched rows_by_group(const Batched& a, const Batched& b, const Batched& ends) {
  RULE_EXPECT(ends.size(0) == b.size(0), "expected one offset for each matrix");
  if (!b.batched() && a.dtype() == at::kFloat && b.dtype() == at::kFloat &&
      !mode_on(Mode::kPortable) && current_level() == 1 && is_plain(a.value) && is_plain(b.value) &&
      is_plain(ends.value) && a.numel() != 0 && b.numel() != 0) {
    return Batched::unfolded(one_group_at_a_time(a.expanded(), b.value, ends.expanded()));
  }
  const Groups groups(ends, a.size(0));
  // The result of an unused row is not specified, but it must not reach the matrices' gradient.
  const Tensor rows = may_get_gradient(b.value) ? groups.used_rows(a) : a.folded();
  if (b.batched()) return Batched::unfolded(grouped(rows, b.folded(), groups.separate_ends()));
  const Tensor order = groups.merged_order();
  const Tensor sorted = grouped(rows.index_select(0, order), b.value, groups.merged_ends());
  return Batched::unfolded(sorted.index_select(0, order.argsort()));
}

// [M, K] x [K, N] -> [G, M, N], with K cut into groups.
Batched sums_by_group(const Batched& a, const Batched& b, const Batched& ends) {
  const Groups groups(ends, b.size(0));
  return Batched::unfolded(
      grouped(groups.used_rows(transposed(a)).t(), groups.used_rows(b), groups.separate_ends()));
}

Batched grouped_mm(const Batched& a, const Batched& b, const Batched& ends, const Batched& bias,
                   std::optional<ScalarType> dtype) {
  RULE_EXPECT(
      (a.dim() == 2 || a.dim() == 3) && (b.dim() == 2 || b.dim() == 3) && a.size(-1) == b.size(-2),
      "expected matrices, or stacks of them, that can be multiplied");
  RULE_EXPECT(!bias.defined() && dtype.value_or(a.dtype()) == a.dtype(),
              "a bias, or a result of another dtype, is not supported");
  if (a.dim() == 3 && b.dim() == 3) {
    RULE_EXPECT(!ends.defined() && a.size(0) == b.size(0), "expected equal stacks and no offs");
    return Batched::unfolded(
        at::_grouped_mm(with_aligned_strides(a.folded()), with_aligned_strides(b.folded())));
  }
  RULE_EXPECT(ends.defined() && ends.dim() == 1 && ends.size(0) > 0 && ends.dtype() == at::kInt,
              "offs must be a vector of dtype int32");
  if (b.dim() == 3) return rows_by_group(a, b, ends);
  if (a.dim() == 3) return transposed(rows_by_group(transposed(b), transposed(a), ends));
  return sums_by_group(a, b, ends);
}

// Each sample adds its own groups, unless all share one stack of matrices.
void within_group_limit(Call& call) {
  constexpr int64_t kMostGroups = 1023;  // Of the CUDA kernel.
  const auto argument = [&](size_t i) { return adapter::from_value<Batched>(call[i]); };
  const Batched a = argument(0), b = argument(1), ends = argument(2);
  const bool shared = (a.dim() == 2 && b.dim() == 3 && !b.batched()) ||
                      (a.dim() == 3 && b.dim() == 2 && !a.batched());
  if (shared || a.dim() == 0) return adapter::boxed<grouped_mm>(call);
  const SymInt groups = ends.defined() ? ends.numel() : a.size(0);
  in_batches_of(how_many(groups, kMostGroups), call,
                [](Call& each) { adapter::boxed<grouped_mm>(each); });
}

}  // namespace

RULES(rules) { rules.handle(Kind::kRule, within_group_limit, {"_grouped_mm"}); }

}  // namespace batchrules
