// Scaled dot-product attention.
#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

template <class T = Tensor>
struct Attention {
  T query{}, key{}, value{}, mask{};
};

template <class T = Tensor>
struct Attended {
  T output{}, logsumexp{};
};

struct Heads {
  Tensor query, key, value;  // [..., H, T, E], and twice [..., H or H / n, S, E].
  Tensor mask;               // Added to the scores [..., H, T, S], or absent.
  bool causal;
  double scale;

  // The math form: it holds all the scores, and can be differentiated in every mode.
  Tensor scores() const;
  Tensor attend(const Tensor& weights) const;
  Tensor by_formula() const;

  // Whether one sample suits the flash kernels: [N, H, T, E] with keys and values of one shape.
  bool is_regular() const;
  // For a regular sample on the CPU.
  Attended<> flash() const;
  Attention<> flash_backward(const Tensor& grad, const Attended<>& results) const;
  // Gradients that another kernel has found, with the derivatives of the math form's.
  Attention<> differentiable(const Tensor& grad, const Attention<>& found) const;
  // The mask, with as many dimensions as the query.
  Tensor full_rank_mask() const;

  // Lanes as more of the batch: [L, N, ...] -> [L * N, ...], as PyTorch's flash kernels take them.
  Heads folded(const SymInt& lanes) const;
};

Tensor fold_heads(const Tensor& tensor, const SymInt& lanes);
double attention_scale(const Tensor& query, std::optional<double> scale);

}  // namespace batchrules
