#include "batchrules/runner/journal.h"

namespace batchrules {
namespace {

Tensor bytes_of(const Tensor& tensor) {
  return at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage());
}

// A write in place joins this one to the graph of what is written.
Tensor base_of(const Tensor& tensor) { return tensor.is_view() ? Tensor(tensor._base()) : tensor; }

}  // namespace

const c10::StorageImpl* memory_of(const Tensor& tensor) {
  const Tensor value = innermost_value(tensor);
  return value.has_storage() ? value.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl()
                             : nullptr;
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.is_same(b) || (memory_of(a) && memory_of(a) == memory_of(b) && a.dtype() == b.dtype() &&
                          a.sym_sizes() == b.sym_sizes() && a.sym_strides() == b.sym_strides() &&
                          a.sym_storage_offset() == b.sym_storage_offset() &&
                          a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg());
}

bool Journal::is_old(const Tensor& tensor) const {
  // A subclass's own writes are made inside the operator, and its storage may be a pretence.
  const bool holds_data = !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python);
  return holds_data && memory_of(tensor) && !new_.contains(memory_of(tensor));
}

void Journal::save(const Tensor& tensor) {
  if (tensors_.contains(tensor.unsafeGetTensorImpl())) return;
  const Saved saved{tensor, tensor.variable_data(), base_of(tensor).requires_grad()};
  tensors_.emplace(tensor.unsafeGetTensorImpl(), saved);
  if (!bytes_.contains(memory_of(tensor))) bytes_[memory_of(tensor)] = bytes_of(tensor).clone();
}

void Journal::undo() {
  for (const auto& [_, saved] : tensors_) {
    const Tensor base = base_of(saved.tensor);
    if (base.requires_grad() && !saved.had_graph) base.detach_();
    if (!is_same_view(saved.tensor, saved.view)) saved.tensor.set_data(saved.view);
    if (const auto bytes = bytes_.extract(memory_of(saved.view))) {
      const Tensor now = bytes_of(saved.view);
      const int64_t length = std::min(now.numel(), bytes.mapped().numel());  // It may be freed.
      now.narrow(0, 0, length).copy_(bytes.mapped().narrow(0, 0, length));
    }
  }
}

}  // namespace batchrules
