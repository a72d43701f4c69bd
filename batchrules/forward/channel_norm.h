// Group, instance and batch norm of images [N, C, *S], which have one parameter a channel.
#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

// These check one sample's arguments, and update running statistics. -> y, mean, rstd.
Tensors group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias,
                   double eps);

struct Running {
  Tensor mean, variance;
  bool training;  // Whether x gives the statistics, and these are only updated.
  double momentum;
};
Tensors batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                   const Running& running, double eps);
Tensors instance_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                      const Running& running, double eps);

}  // namespace batchrules
