// The records that most layers share.
#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

template <class T = Tensor>
struct Affine {
  T x{}, weight{}, bias{};
};

// The tensors of the backward operator of a linear layer or a convolution.
template <class T = Tensor>
struct Pullback {
  T grad{}, x{}, weight{};
};

}  // namespace batchrules
