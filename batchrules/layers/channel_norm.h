// Group, instance and batch norm of images [N, C, *S], which have one parameter a channel.
#pragma once

#include "batchrules/layers/norm_formula.h"

namespace batchrules {

template <class T = Tensor>
struct ChannelNorm {
  T x{}, weight{}, bias{};
  T known_mean{}, known_variance{};  // Of batch norm in eval mode.
};

// The fused operators, on one sample whose arguments have been checked. Batch norm has `groups` 0.
Normalised<> channel_norm(const ChannelNorm<>& layer, int64_t groups, double eps);
Affine<> channel_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                               const Tensor& rstd, const Tensor& weight, int64_t groups,
                               bool frozen, Affine<bool> wanted);

}  // namespace batchrules
