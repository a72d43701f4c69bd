#include "batchrules/kernels/simd/narrow.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// The row of an optional [period, width] array that belongs to this row of x.
template <class T>
INLINE T* in_turn(const auto& p, T* rows, int64_t row) {
  return rows && p.period > 1 ? rows + row % p.period * p.width : rows;
}

template <class S, class T>
void normalise_row(const RowNorm<S, T>& p, int64_t lane, int64_t row) {
  const int64_t width = p.width, index = lane * p.rows + row;
  const S* x = p.x[lane] + row * width;
  const T *weight = in_turn(p, p.weight[lane], row), *bias = in_turn(p, p.bias[lane], row);
  S* y = p.y + index * width;

  // The second pass sums around the first one's mean, so a large mean costs no accuracy.
  T centre = 0;
  if (p.mean) {
    const auto values = [&](int64_t i, auto part) INLINED { return Terms<T>{load(x + i, part)}; };
    centre = sum_vectors<T>(width, values).first / width;
  }
  const Sums sums = sum_vectors<T>(width, [&](int64_t i, auto part) INLINED {
    const Vec<T> offset = load(x + i, part) - centre;
    return Terms<T>{offset, offset * offset};
  });
  const double rest = p.mean ? sums.first / width : 0, variance = sums.second / width - rest * rest;
  const T rstd = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + p.eps), shift = rest * rstd;
  if (p.mean) p.mean[index] = centre + rest;
  p.rstd[index] = rstd;
  if (p.variance) p.variance[index] = variance < 0 ? 0 : variance;

  for_vectors<T>(width, [&](int64_t i, auto part) INLINED {
    Vec<T> value = (load(x + i, part) - centre) * rstd - shift;
    if (weight) value *= load(weight + i, part);
    if (bias) value += load(bias + i, part);
    store(y + i, value, part);
  });
}

// With n the normalised row and s = grad * weight: grad_x = rstd * (s - mean(s) - n * mean(s * n)).
template <class S, class T>
void pull_back_row(const RowNormBackward<S, T>& p, int64_t lane, int64_t row, T* grad_weight,
                   T* grad_bias, T* room) {
  const int64_t width = p.width;
  const S *grad = p.grad[lane] + row * width, *x = p.x[lane] + row * width;
  const T* weight = in_turn(p, p.weight[lane], row);
  const T mean = p.mean.data ? p.mean[lane][row] : 0, rstd = p.rstd[lane][row];
  S* grad_x = p.grad_x ? p.grad_x + (lane * p.rows + row) * width : nullptr;
  if constexpr (std::is_same_v<S, T>) room = grad_x;

  const Sums sums = sum_vectors<T>(width, [&](int64_t i, auto part) INLINED {
    const Vec<T> g = load(grad + i, part), normal = (load(x + i, part) - mean) * rstd;
    if (grad_weight) store(grad_weight + i, load(grad_weight + i, part) + g * normal, part);
    if (grad_bias) store(grad_bias + i, load(grad_bias + i, part) + g, part);
    const Vec<T> scaled = weight ? g * load(weight + i, part) : g;
    // Made again, s would be fused unrounded into s - mean(s), and rstd would magnify the gap.
    if (grad_x) store(room + i, scaled, part);
    return Terms<T>{scaled, scaled * normal};
  });
  if (!grad_x) return;

  const T shift = p.mean.data ? sums.first / width : 0, slope = sums.second / width * rstd;
  for_vectors<T>(width, [&](int64_t i, auto part) INLINED {
    const Vec<T> scaled = load(room + i, part);
    store(grad_x + i, (scaled - shift - (load(x + i, part) - mean) * slope) * rstd, part);
  });
}

template <class S, class T>
void forward(const RowNorm<S, T>& p) {
  parallel_for(p.lanes * p.rows, p.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) normalise_row(p, i / p.rows, i % p.rows);
  });
}

template <class S, class T>
void backward(const RowNormBackward<S, T>& p) {
  parallel_for(p.lanes * p.chunks, p.rows / p.chunks * p.width, [&](int64_t begin, int64_t end) {
    const Scratch<T> room(std::is_same_v<S, T> ? 0 : p.width);
    for (int64_t task = begin; task < end; ++task) {
      const auto cleared = [&](T* grads) {
        if (grads) clear(grads += task * p.period * p.width, p.period * p.width);
        return grads;
      };
      T *grad_weight = cleared(p.grad_weight), *grad_bias = cleared(p.grad_bias);
      const int64_t chunk = task % p.chunks, last = (chunk + 1) * p.rows / p.chunks;
      for (int64_t row = chunk * p.rows / p.chunks; row < last; ++row) {
        pull_back_row<S, T>(p, task / p.chunks, row, in_turn(p, grad_weight, row),
                            in_turn(p, grad_bias, row), room);
      }
    }
  });
}

}  // namespace

SOLVE_IN_ALL_TYPES(RowNorm, forward)
SOLVE_IN_ALL_TYPES(RowNormBackward, backward)

}  // namespace batchrules::simd::BATCHRULES_ISA
