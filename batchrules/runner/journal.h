// Tells the memory that a run has made from older memory, and undoes its writes to the latter.
#pragma once

#include <unordered_set>

#include "batchrules/core/call.h"

namespace batchrules {

// The storage under every wrapper, or null for a tensor without one.
const c10::StorageImpl* memory_of(const Tensor& tensor);
// Whether two plain tensors are the same elements of the same memory.
bool is_same_view(const Tensor& a, const Tensor& b);

class Journal {
 public:
  // Older memory was alive all along, so it never has the address of any that is noted here.
  void note_new(const c10::StorageImpl* memory) { new_.insert(memory); }
  bool is_old(const Tensor& tensor) const;

  // Before a write to a plain tensor.
  void save(const Tensor& tensor);
  bool empty() const { return tensors_.empty(); }
  void undo();

 private:
  struct Saved {
    Tensor tensor, view;
    bool had_graph;
  };

  std::unordered_set<const c10::StorageImpl*> new_;
  std::unordered_map<const c10::TensorImpl*, Saved> tensors_;
  std::unordered_map<const c10::StorageImpl*, Tensor> bytes_;
};

}  // namespace batchrules
