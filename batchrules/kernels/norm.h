// Fused normalisation and PReLU. Statistics are float32 for the low precisions.
#pragma once

#include "batchrules/kernels/tensors.h"

namespace batchrules::kernels {

// Over the last `dims` dimensions of x; RMS norm if not `centred`.
// -> y, mean (if centred), rstd. The statistics keep the normalised dimensions, as ones.
Tensors row_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t dims,
                 bool centred, double eps);
// -> the gradients of x, weight and bias, the last two in the statistics' dtype.
Tensors row_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                          const Tensor& rstd, const Tensor& weight, int64_t dims, int64_t wanted);

// x: [L, N, C, *S]. With `groups`, statistics are [L, N, groups]. With 0 it is batch norm, and they
// are [L, C], taken from x unless they are known. -> y, mean, rstd, variance (biased).
Tensors channel_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                     const Tensor& known_mean, const Tensor& known_variance, int64_t groups,
                     double eps);
Tensors channel_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                              const Tensor& rstd, const Tensor& weight, int64_t groups, bool frozen,
                              int64_t wanted);

// Along the changes of x, the weight and the bias, any of which may be absent: -> the change of y,
// and those of the gradients of x and the weight for a fixed `grad`. Bits 0 to 2 ask for them.
Tensors row_norm_changes(const Tensor& grad, const Tensor& x, const Tensor& mean,
                         const Tensor& rstd, const Tensor& weight, const Tensor& dx,
                         const Tensor& dweight, const Tensor& dbias, int64_t dims, int64_t wanted);
Tensors channel_norm_changes(const Tensor& grad, const Tensor& x, const Tensor& mean,
                             const Tensor& rstd, const Tensor& weight, const Tensor& dx,
                             const Tensor& dweight, const Tensor& dbias, int64_t groups,
                             bool frozen, int64_t wanted);

// x: [L, N, C, *S] and slope: [L, C], or any x and slope: [L, 1].
Tensors prelu(const Tensor& x, const Tensor& slope);
Tensors prelu_backward(const Tensor& grad, const Tensor& x, const Tensor& slope, int64_t wanted);

}  // namespace batchrules::kernels
