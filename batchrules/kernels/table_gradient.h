// The gradient of embedding tables, one for each lane.
#pragma once

#include <ATen/ATen.h>

namespace batchrules::kernels {

// Adds row sources[l, j] of grad [L, m, D], times scales[l, j], to row indices[l, j] of zeros
// [L, rows, D]. Without sources it is row j, and without scales 1. An entry whose index is
// `padding`, or whose index or source is out of range, is skipped. Any argument may have one lane
// for all.
at::Tensor table_gradient(const at::Tensor& grad, const at::Tensor& indices,
                          const at::Tensor& sources, const at::Tensor& scales, int64_t lanes,
                          int64_t rows, int64_t padding);

}  // namespace batchrules::kernels
