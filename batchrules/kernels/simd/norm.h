// Normalisation and PReLU. Null stands for an absent input or an unwanted output.
#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

// Layer norm, or RMS norm where there is no mean. x: [lanes, rows, width].
template <class T>
struct RowNorm {
  int64_t lanes, rows, width;
  double eps;
  Lanes<T> x, weight, bias;
  T *y, *mean, *rstd;
};

// A lane's rows are cut into `chunks`, and the parameter gradients are [lanes, chunks, width].
template <class T>
struct RowNormBackward {
  int64_t lanes, rows, width, chunks;
  Lanes<T> grad, x, mean, rstd, weight;
  T *grad_x, *grad_weight, *grad_bias;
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
template <class T>
struct ChannelNorm {
  Images images;
  double eps;
  Lanes<T> x, weight, bias, known_mean, known_variance;
  T *y, *mean, *rstd, *variance;
};

// The parameter gradients are [lanes, sets, channels].
template <class T>
struct ChannelNormBackward {
  Images images;
  bool frozen;  // The statistics do not depend on x.
  Lanes<T> grad, x, mean, rstd, weight;
  T *grad_x, *grad_weight, *grad_bias;
};

template <class T>
struct Prelu {
  Images images;
  Lanes<T> x, slope;
  T* y;
};

template <class T>
struct PreluBackward {
  Images images;
  Lanes<T> grad, x, slope;
  T *grad_x, *grad_slope;
};

}  // namespace batchrules::simd
