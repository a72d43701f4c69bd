// x[i, :, j], where i has no dimensions. In a loop Python reads such an index as an integer, and
// the result is x[i][:, j]. A batched one arrives as an index tensor, and two index tensors around
// a slice send the dimensions of j to the front.
#include "batchrules/rewrites/scalar_index.h"

#include "batchrules/core/indices.h"
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

bool is_scalar(const Tensor& index) {
  return index.defined() && index.dim() == 0 && is_index(index.scalar_type()) &&
         batch_levels(index) != 0;
}

void index_get(Call& call) { move_scalar_indices(call) ? call.dispatch() : call.stock(); }

}  // namespace

bool move_scalar_indices(Call& call) {
  if (!any_tensor(call[1], is_scalar)) return false;
  const Tensor self = call[0].toTensor();
  const auto indices = adapter::from_value<Tensors>(call[1]);
  // The slices before the first other index, then the scalars, then the rest.
  Dims dims[3];
  Tensors parts[3];
  int64_t dim = 0;
  for (const auto& index : indices) {
    const int part = is_scalar(index) ? 1 : index.defined() || !parts[2].empty() ? 2 : 0;
    const bool mask = index.defined() && !is_index(index.scalar_type());
    for (int64_t n = mask ? index.dim() : 1; n > 0; --n) dims[part].push_back(dim++);
    parts[part].push_back(index);
  }
  if (parts[2].empty() || dim > self.dim()) return false;

  Dims order;
  c10::List<std::optional<Tensor>> moved;
  for (int part = 0; part < 3; ++part) {
    order.insert(order.end(), dims[part].begin(), dims[part].end());
    for (const auto& index : parts[part]) {
      moved.push_back(index.defined() ? std::optional(index) : std::nullopt);
    }
  }
  if (std::ranges::is_sorted(order)) return false;
  while (dim < self.dim()) order.push_back(dim++);
  call[0] = self.permute(order);
  call[1] = moved;
  return true;
}

RULES(rules) { rules.handle(Kind::kRewrite, index_get, {"index.Tensor"}); }

}  // namespace batchrules
