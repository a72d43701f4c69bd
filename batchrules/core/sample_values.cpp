#include "batchrules/core/sample_values.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include "batchrules/core/empty_batch.h"
#include "batchrules/core/modes.h"

namespace batchrules {
namespace {

// Reads a few indices on the CPU directly, where five operators would cost more than the caller's
// own work. A tracer must see those operators, though.
bool are_plainly_inside(const Tensor& index, const SymInt& low, const SymInt& high) {
  if (!index.is_cpu() || at::isTensorSubclassLike(index) || index.scalar_type() != at::kLong ||
      index.is_neg() || !index.is_contiguous() || index.numel() > 4096) {
    return false;
  }
  const std::span values(index.const_data_ptr<int64_t>(), index.numel());
  return std::ranges::all_of(values, [&](int64_t value) { return low <= value && high > value; });
}

}  // namespace

void require_all(const Tensor& holds, const std::string& cause) {
  if (on_stand_in()) return;
  const std::string message = Call::current().name() + ": " + cause;
  without_transforms([&] { at::_assert_async(innermost_value(holds).all(), message); });
}

void require_indices(const Tensor& index, const SymInt& low, const SymInt& high) {
  if (are_plainly_inside(innermost_value(index), low, high)) return;
  const Tensor inside = index.ge(low) & index.lt(high);
  try {
    require_all(inside, c10::str("an index is out of range [", low, ", ", high, ")"));
  } catch (const c10::Error& error) {
    TORCH_CHECK_INDEX(false, error.msg());
  }
}

int64_t agreed_size(const Tensor& size, int64_t least) {
  const Tensor wanted = size.clamp_min(least);
  int64_t smallest = least, largest = least;
  without_transforms([&] {
    const Tensor all = innermost_value(wanted);
    if (all.numel() == 0) return;
    smallest = all.min().item<int64_t>();
    largest = all.max().item<int64_t>();
  });
  if (smallest == largest) return largest;
  RULE_CHECK(mode_on(Mode::kBranchOnValues),
             "vmap cannot batch a result whose size depends on the values: it is ", smallest,
             " in one sample and ", largest, " in another. Give the size as an argument.");
  return wanted.item<int64_t>();
}

}  // namespace batchrules
