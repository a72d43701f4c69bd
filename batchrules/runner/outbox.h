// Takes the factors and the dense gradients of a backward pass to Python, where _step/factors.py
// defines the operators. Small ones wait here and go in bundles, as each call costs the host time.
#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// One use of a parameter. Its tensors are one sample's, inside the transforms.
struct Use {
  const char* name;  // Of the operator that takes it.
  int64_t parameter, first;
  Tensors tensors;
  Stack options;
  // If it covers all of the parameter, its shape and its dtype. Only such uses are stacked.
  Dims whole = {};
  ScalarType dtype = ScalarType::Undefined;
};

void send_use(Use use);
// After a parameter's last use, with the gradient of those that gave no factors, if there is one.
void send_rest(int64_t parameter, const Tensor& dense);

}  // namespace batchrules
