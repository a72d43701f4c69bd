// Operators over runs of elements whose lengths are in a tensor.
#include "batchrules/forward/segments.h"

#include "batchrules/core/leading.h"
#include "batchrules/core/sample_values.h"

namespace batchrules {
namespace {

// Counts [K] -> each of 0, ..., K - 1 repeated that often.
Tensor repeat_interleave(const Tensor& counts, const std::optional<SymInt>& given_size) {
  const ScalarType dtype = counts.scalar_type();
  RULE_EXPECT(counts.dim() == 1 && (dtype == at::kLong || dtype == at::kInt),
              "repeats must be a vector of dtype int32 or int64");
  require_all(counts.ge(0), "repeats must not be negative");
  const SymInt size = given_size ? *given_size : SymInt(agreed_size(counts.sum(), 0));
  require_all(counts.sum().eq(size), "repeats must add up to output_size");
  // Each place gets the number of runs that end at or before it.
  return at::zeros_symint({size + 1}, counts.options())
      .scatter_add(0, counts.cumsum(0), at::ones_like(counts))
      .narrow_symint(0, 0, size)
      .cumsum(0, dtype);
}

}  // namespace

void by_segments(Call& call) {
  const auto find = [&](const char* name) { return call.schema().argumentIndexWithName(name); };
  const auto tensor = [&](const char* name) {
    return adapter::from_value<Batched>(call[*find(name)]);
  };
  const Batched data = tensor("data"), lengths = tensor("lengths"), offsets = tensor("offsets");
  const Batched& cuts = offsets.defined() ? offsets : lengths;
  const int64_t axis = c10::maybe_wrap_dim(call[*find("axis")].toInt(), data.dim());
  RULE_EXPECT(cuts.defined() && data.dim() > 0 && cuts.dim() == axis + 1,
              "expected lengths or offsets whose last dimension is `axis`");
  for (int64_t dim = 0; dim < axis; ++dim) {
    RULE_CHECK(cuts.size(dim) == data.size(dim),
               "lengths and offsets must have the sizes of data before `axis`");
  }

  // The kernel checks lengths with item(), and offsets not at all.
  const SymInt size = data.size(axis);
  const auto unsafe = find("unsafe");
  const Tensor ends = offsets.defined() ? cuts.value : cuts.batch_first().sum(-1);
  const bool exact = !offsets.defined() && unsafe && !call[*unsafe].toBool();
  require_all(cuts.value.ge(0), "lengths and offsets must not be negative");
  require_all(exact ? ends.eq(size) : ends.le(size), "the segments do not match the size of data");
  if (unsafe) call[*unsafe] = true;

  call[*find("axis")] = axis + 1;
  Stacked{0}(call);
}

RULES(rules) {
  rules.handle(Kind::kRule, by_segments, {"segment_reduce"});
  rules.decompose<repeat_interleave>("repeat_interleave.Tensor");
}

}  // namespace batchrules
