// Normalisation and PReLU. Null stands for an absent input or an unwanted output.
#pragma once

#include <type_traits>

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

// Activations are stored as S. All else, and the arithmetic, is in T: float for these two.
enum class BFloat16 : uint16_t {};
enum class Half : uint16_t {};
template <class S>
using Real = std::conditional_t<sizeof(S) == 2, float, S>;

// For processors that do not convert.
float from_half(uint16_t bits);
uint16_t to_half(float value);

// Layer norm, or RMS norm where there is no mean. x: [lanes, rows, width]. The parameters are
// [period, width], and the rows take turns with them.
template <class S, class T = Real<S>>
struct RowNorm {
  int64_t lanes, rows, width, period;
  double eps;
  Lanes<S> x;
  Lanes<T> weight, bias;
  S* y;
  T *mean, *rstd, *variance;
};

// A lane's rows are cut into `chunks`. The parameter gradients are [lanes, chunks, period, width].
template <class S, class T = Real<S>>
struct RowNormBackward {
  int64_t lanes, rows, width, period, chunks;
  Lanes<S> grad{}, x{};
  Lanes<T> mean{}, rstd{}, weight{};
  S* grad_x{};
  T *grad_weight{}, *grad_bias{};
};

// The second-order terms of a norm, along a change of x, the weight and the bias: the change of y,
// and for a fixed `grad` those of the gradients of x and the weight. With n the normalised x,
// s = grad * weight and P(v) = rstd * (v - mean(v) - n * mean(v * n)), they are
//
//   y       weight * P(dx) + n * dweight + dbias
//   x       P(grad * dweight) - rstd * (n * mean(dx * P(s)) + mean(s * n) * P(dx) + mean(dx * n) *
//   P(s)) weight  the sum of grad * P(dx)
template <class S, class T = Real<S>>
struct Changes {
  Lanes<S> of_x;
  Lanes<T> of_weight, of_bias;
  S* y;  // The other two go where the backward problem puts its gradients.
};

template <class S>
struct RowNormChanges : RowNormBackward<S> {
  Changes<S> changes;
};

// Activations of shape [lanes, batch, channels, size], or [lanes, batch, size, channels] if
// interleaved. Statistics belong to a *set*: one image, or a lane's whole batch if pooled.
struct Images {
  int64_t lanes, batch, channels, size;
  bool interleaved, pooled;
  int64_t group;  // The channels that share statistics.

  int64_t sets() const { return pooled ? 1 : batch; }
};

// Statistics are [lanes, sets, channels / group], and are given if `known_mean` is.
template <class S, class T = Real<S>>
struct ChannelNorm {
  Images images;
  double eps;
  Lanes<S> x;
  Lanes<T> weight, bias, known_mean, known_variance;
  S* y;
  T *mean, *rstd, *variance;
};

// The parameter gradients are [lanes, sets, channels].
template <class S, class T = Real<S>>
struct ChannelNormBackward {
  Images images;
  bool frozen;  // The statistics do not depend on x.
  Lanes<S> grad{}, x{};
  Lanes<T> mean{}, rstd{}, weight{};
  S* grad_x{};
  T *grad_weight{}, *grad_bias{};
};

template <class S>
struct ChannelNormChanges : ChannelNormBackward<S> {
  Changes<S> changes;
};

template <class S, class T = Real<S>>
struct Prelu {
  Images images;
  Lanes<S> x;
  Lanes<T> slope;
  S* y;
};

template <class S, class T = Real<S>>
struct PreluBackward {
  Images images;
  Lanes<S> grad, x;
  Lanes<T> slope;
  S* grad_x;
  T* grad_slope;
};

}  // namespace batchrules::simd
