// What every normalisation has in common: its formula in primitive operators, and its dtypes.
#pragma once

#include "batchrules/layers/affine.h"

namespace batchrules {

// They keep the reduced dimensions. RMS norm has no mean, and its variance is the mean square.
struct Statistics {
  Tensor mean, rstd, variance;
};

// The results of a forward operator. Those after y are for its derivative.
template <class T = Tensor>
struct Normalised {
  T y{}, mean{}, rstd{}, variance{};
};

Statistics statistics_of(const Tensor& x, const Dims& dims, bool centred, double eps);

// All broadcast against x, and are computed in the dtype of rstd.
Tensor standardise(const Tensor& x, const Statistics& statistics);
Tensor scale_and_shift(const Tensor& x, const Tensor& weight, const Tensor& bias);

// Saved statistics with their values as given, and with the derivatives that they have as functions
// of x. PyTorch's own double backward reads saved statistics in this way.
Statistics tied_to(const Tensor& x, const Statistics& saved, const Dims& dims);

// Without its mean, if x is. Rounding leaves standardise(x) a small mean, which a product with a
// large one would magnify.
Tensor centred_like(const Tensor& change, const Statistics& statistics, const Dims& dims);

// The gradient of x, given that of standardise(x), which is `normal`.
Tensor pull_back_standardise(const Tensor& grad, const Tensor& normal, const Statistics& statistics,
                             const Dims& dims);

// A result that does not depend on x must not lead a later derivative back through it: what made x
// may have been overwritten.
inline Tensor cut_off_unless(bool is_read, const Tensor& x) { return is_read ? x : x.detach(); }

// With no dimensions to sum, at::sum would sum them all.
inline Tensor sum_over(const Tensor& tensor, const Dims& dims, ScalarType dtype) {
  return dims.empty() ? tensor.to(dtype, false, /*copy=*/true) : tensor.sum(dims, false, dtype);
}

// Statistics are kept in this dtype: float32 for the low precisions.
ScalarType statistics_dtype(const Tensor& x);
// The dtype in which x goes to PyTorch's kernels. On the CPU they would round the statistics.
ScalarType kernel_dtype(const Tensor& x);

// Raises the loop's error unless the parameters' dtypes suit x. Batch norm's kernels take float32
// parameters beside a low precision on every device, and the others on the CPU alone.
void expect_norm_dtypes(const Tensor& x, at::TensorList parameters, bool batch_norm = false);

// Gives the results of PyTorch's native operators the loop's dtypes. In low precision those depend
// on the device and the operator, so they are read off one sample.
Tensors in_native_dtypes(const Tensor& x, Tensors results);

template <template <class> class Record>
Record<Tensor> with_native_dtypes(const Tensor& x, const Record<Tensor>& results) {
  return named<Record>(in_native_dtypes(x, listed(results)));
}

}  // namespace batchrules
