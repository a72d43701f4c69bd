// Autograd for fused operators. torch::autograd::Function refuses to run under a transform, so the
// graph node is built by hand.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "batchrules/core/fused.h"

namespace batchrules {

// The side of a fused operator's node that runner/factors.cpp sees.
struct Diverting {
  virtual bool can_divert(size_t input) const = 0;
  virtual void divert(size_t input, Outlet outlet) = 0;
  // Whether its inputs are saved through hooks, as in a checkpoint.
  virtual bool saves_by_hooks() const = 0;
  // Its inputs, and then its outputs. Those that it does not keep are undefined.
  virtual std::span<torch::autograd::SavedVariable> saved() = 0;
  // Its arguments after the tensors. The last tells whether the tensors have lanes.
  virtual std::span<const IValue> options() const = 0;

 protected:
  ~Diverting() = default;
};

// The Autograd kernel: runs the operator and records it.
void record_fused(const Fused& op, Call& call);

}  // namespace batchrules
