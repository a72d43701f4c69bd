// Finds the tokens whose gradient is all zeros: padding, and those that a pooled output never read.
#pragma once

#include "batchrules/kernels/simd/vector.h"

namespace batchrules::simd::BATCHRULES_ISA {

// Whether term(value) is zero for all the values. Most rows show that it is not in their first
// line.
template <class Term>
INLINE bool all_vanish(const float* values, int64_t count, const Term& term) {
  for (int64_t start = 0, run = kLine; start < count; start += run, run = 16 * kLine) {
    Vec<int32_t> found{};
    for_vectors<float>(smaller(run, count - start), [&](int64_t i, auto part) INLINED {
      found |= term(load(values + start + i, part)) != 0;
    });
    if (total<int32_t>(found)) return false;
  }
  return true;
}

inline bool is_zero(const float* values, int64_t count) {
  return all_vanish(values, count, [](Floats value) INLINED { return value; });
}

// A zero cancels only what is finite.
inline bool is_finite(const float* values, int64_t count, float scale = 1) {
  return all_vanish(values, count, [&](Floats value) INLINED { return value * scale * 0; });
}

// The numbers of `count` lines: first those that are kept, and then the idle ones.
struct Lines {
  template <class IsIdle>
  Lines(int64_t count, int64_t length, const IsIdle& is_idle) : order(count) {
    const Scratch<bool> idle(count);
    parallel_for(count, length / 8, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) idle[i] = is_idle(i);
    });
    for (int64_t i = 0, back = count; i < count; ++i) order[idle[i] ? --back : kept++] = i;
  }

  const Scratch<int64_t> order;
  int64_t kept = 0;
};

}  // namespace batchrules::simd::BATCHRULES_ISA
