#include "batchrules/kernels/simd/softmax.h"

#include "batchrules/kernels/simd/vector.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// The result is g - p * sum(g) for log_softmax, and p * (g - sum(g * p)) for softmax.
template <bool log, class V>
INLINE V term(V g, V p) {
  return log ? g : g * p;
}
template <bool log, class V>
INLINE V finish(V g, V p, V sum) {
  return log ? g - p * sum : p * (g - sum);
}

template <bool log, class T>
void row(const T* g, const T* p, int64_t size, T* result) {
  const Sums sums = sum_vectors<T>(size, [&](int64_t i, auto part) INLINED {
    return Terms<T>{term<log>(load(g + i, part), load(p + i, part))};
  });
  const Vec<T> sum = splat(static_cast<T>(sums.first));
  for_vectors<T>(size, [&](int64_t i, auto part) INLINED {
    store(result + i, finish<log>(load(g + i, part), load(p + i, part), sum), part);
  });
}

// [size, inner]: each element of a vector is a problem of its own.
template <bool log, class T>
void columns(const T* g, const T* p, int64_t size, int64_t inner, T* sums, T* result) {
  clear(sums, inner);
  for (int64_t at = 0; at < size * inner; at += inner) {
    for_vectors<T>(inner, [&](int64_t i, auto part) INLINED {
      const Vec<T> added = term<log>(load(g + at + i, part), load(p + at + i, part));
      store(sums + i, load(sums + i, part) + added, part);
    });
  }
  for (int64_t at = 0; at < size * inner; at += inner) {
    for_vectors<T>(inner, [&](int64_t i, auto part) INLINED {
      store(result + at + i,
            finish<log>(load(g + at + i, part), load(p + at + i, part), load(sums + i, part)),
            part);
    });
  }
}

template <bool log, class T>
void backward(const SoftmaxBackward<T>& p) {
  const int64_t block = p.size * p.inner;
  parallel_for(p.lanes * p.outer, block, [&](int64_t begin, int64_t end) {
    const Scratch<T> sums(p.inner);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t lane = task / p.outer, offset = task % p.outer * block;
      const T *g = p.grad[lane] + offset, *probabilities = p.probabilities[lane] + offset;
      T* result = p.result + task * block;
      p.inner == 1 ? row<log>(g, probabilities, p.size, result)
                   : columns<log, T>(g, probabilities, p.size, p.inner, sums, result);
    }
  });
}

}  // namespace

// clang-format off
template <> void solve(const SoftmaxBackward<float>& p) { p.log ? backward<true>(p) : backward<false>(p); }
template <> void solve(const SoftmaxBackward<double>& p) { p.log ? backward<true>(p) : backward<false>(p); }
// clang-format on

}  // namespace batchrules::simd::BATCHRULES_ISA
