// What embeddings and embedding bags share: each sample's table is written once.
#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

// One sample's table [rows, D]. The arguments are those of kernels::table_gradient.
Tensor table_gradient(const Tensor& grad, const Tensor& indices, const Tensor& sources,
                      const Tensor& scales, const SymInt& rows, const SymInt& padding);

// Scales [n], or 1 if absent, over how often each of the indices [n] occurs.
Tensor over_frequencies(const Tensor& scales, const Tensor& indices, ScalarType dtype);

}  // namespace batchrules
