// What every normalisation has in common: its formula in primitive operators, and its dtypes.
#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// They keep the reduced dimensions. RMS norm has no mean, and its variance is the mean square.
struct Statistics {
  Tensor mean, rstd, variance;
};

Statistics statistics_of(const Tensor& x, const Dims& dims, bool centred, double eps);

// All broadcast against x, and are computed in the dtype of rstd.
Tensor standardise(const Tensor& x, const Statistics& statistics);
Tensor scale_and_shift(const Tensor& x, const Tensor& weight, const Tensor& bias);

// Statistics are kept in this dtype: float32 for the low precisions.
ScalarType statistics_dtype(const Tensor& x);
// The dtype in which x goes to PyTorch's kernels. On the CPU they would round the statistics.
ScalarType kernel_dtype(const Tensor& x);

// Raises the loop's error unless the parameters' dtypes suit x.
void expect_norm_dtypes(const Tensor& x, at::TensorList parameters);

// Gives the results of PyTorch's native operators the loop's dtypes. In low precision those depend
// on the device and the operator, so they are read off one sample.
Tensors with_native_dtypes(const Tensor& x, Tensors results);

inline std::tuple<Tensor, Tensor, Tensor> three(const Tensors& results) {
  return {results[0], results[1], results[2]};
}

}  // namespace batchrules
