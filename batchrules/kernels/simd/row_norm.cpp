#include "batchrules/kernels/simd/norm.h"
#include "batchrules/kernels/simd/vector.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

template <class T>
void normalise_row(const RowNorm<T>& p, int64_t lane, int64_t row) {
  const int64_t width = p.width, index = lane * p.rows + row;
  const T *x = p.x[lane] + row * width, *weight = p.weight[lane], *bias = p.bias[lane];
  T* y = p.y + index * width;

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

  for_vectors<T>(width, [&](int64_t i, auto part) INLINED {
    Vec<T> value = (load(x + i, part) - centre) * rstd - shift;
    if (weight) value *= load(weight + i, part);
    if (bias) value += load(bias + i, part);
    store(y + i, value, part);
  });
}

// With n the normalised row and s = grad * weight: grad_x = rstd * (s - mean(s) - n * mean(s * n)).
template <class T>
void pull_back_row(const RowNormBackward<T>& p, int64_t lane, int64_t row, T* grad_weight,
                   T* grad_bias) {
  const int64_t width = p.width;
  const T *grad = p.grad[lane] + row * width, *x = p.x[lane] + row * width,
          *weight = p.weight[lane];
  const T mean = p.mean.data ? p.mean[lane][row] : 0, rstd = p.rstd[lane][row];
  T* grad_x = p.grad_x ? p.grad_x + (lane * p.rows + row) * width : nullptr;

  const Sums sums = sum_vectors<T>(width, [&](int64_t i, auto part) INLINED {
    const Vec<T> g = load(grad + i, part), normal = (load(x + i, part) - mean) * rstd;
    if (grad_weight) store(grad_weight + i, load(grad_weight + i, part) + g * normal, part);
    if (grad_bias) store(grad_bias + i, load(grad_bias + i, part) + g, part);
    const Vec<T> scaled = weight ? g * load(weight + i, part) : g;
    // Made again, s would be fused unrounded into s - mean(s), and rstd would magnify the gap.
    if (grad_x) store(grad_x + i, scaled, part);
    return Terms<T>{scaled, scaled * normal};
  });
  if (!grad_x) return;

  const T shift = p.mean.data ? sums.first / width : 0, slope = sums.second / width * rstd;
  for_vectors<T>(width, [&](int64_t i, auto part) INLINED {
    const Vec<T> scaled = load(grad_x + i, part);
    store(grad_x + i, (scaled - shift - (load(x + i, part) - mean) * slope) * rstd, part);
  });
}

template <class T>
void forward(const RowNorm<T>& p) {
  parallel_for(p.lanes * p.rows, p.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) normalise_row(p, i / p.rows, i % p.rows);
  });
}

template <class T>
void backward(const RowNormBackward<T>& p) {
  parallel_for(p.lanes * p.chunks, p.rows / p.chunks * p.width, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const auto cleared = [&](T* grads) {
        if (grads) clear(grads += task * p.width, p.width);
        return grads;
      };
      T *grad_weight = cleared(p.grad_weight), *grad_bias = cleared(p.grad_bias);
      const int64_t chunk = task % p.chunks, last = (chunk + 1) * p.rows / p.chunks;
      for (int64_t row = chunk * p.rows / p.chunks; row < last; ++row) {
        pull_back_row(p, task / p.chunks, row, grad_weight, grad_bias);
      }
    }
  });
}

}  // namespace

// clang-format off
template <> void solve(const RowNorm<float>& p) { forward(p); }
template <> void solve(const RowNorm<double>& p) { forward(p); }
template <> void solve(const RowNormBackward<float>& p) { backward(p); }
template <> void solve(const RowNormBackward<double>& p) { backward(p); }
// clang-format on

}  // namespace batchrules::simd::BATCHRULES_ISA
