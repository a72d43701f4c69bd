// The gradient of softmax and of log_softmax, in one pass over memory.
#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

// [lanes, outer, size, inner], normalised along `size`.
template <class T>
struct SoftmaxBackward {
  int64_t lanes, outer, size, inner;
  bool log;
  Lanes<T> grad, probabilities;
  T* result;
};

}  // namespace batchrules::simd
