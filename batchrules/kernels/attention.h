#pragma once

#include "batchrules/kernels/tensors.h"

namespace batchrules::kernels {

// query: [L, N, H, T, E]; key, value: [L, N, H / n, S, E]; the mask is added to the scores
// [L, N, H, T, S], and has their rank. -> output, logsumexp [L, N, H, T].
Tensors attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                  bool causal, double scale);
// -> the gradients of the query, the key and the value.
Tensors attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                           const Tensor& value, const Tensor& mask, const Tensor& output,
                           const Tensor& logsumexp, bool causal, double scale);

}  // namespace batchrules::kernels
