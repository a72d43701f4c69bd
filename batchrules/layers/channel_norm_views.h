// The views of images that normalisation by channel needs.
#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

// Lanes of images [L, N, C, *S] as [L, N, G, C / G, S]. Batch norm has `groups` 0, and G = C.
class Grouping {
 public:
  Grouping(const Tensor& x, int64_t groups);

  Tensor images(const Tensor& tensor) const;
  Tensor parameter(const Tensor& tensor) const;  // [L, C] -> [L, 1, G, C / G, 1]
  Tensor statistic(const Tensor& tensor) const;  // [L, N, G] or [L, C] -> [L, N or 1, G, 1, 1]
  Dims reduced() const { return pooled_ ? Dims{1, 3, 4} : Dims{3, 4}; }

  // The inverses.
  Tensor as_images(const Tensor& tensor) const;
  Tensor as_statistic(const Tensor& tensor, const SymInt& lanes) const;

  // Lanes as more channels, for PyTorch's kernels: [1, L * N * C, S] for group norm, which moves no
  // data, and [N, L * C, S] for batch norm. Parameters and statistics become vectors to match.
  bool can_fold(const SymInt& lanes) const;
  Tensor fold(const Tensor& images, const SymInt& lanes) const;
  Tensor unfold(const Tensor& folded, const SymInt& lanes) const;
  Tensor fold_parameter(const Tensor& tensor, const SymInt& lanes) const;
  Tensor unfold_parameter_gradient(const Tensor& folded, const SymInt& lanes) const;
  // Whether each folded channel has statistics of its own, as in batch and instance norm.
  bool by_channel() const { return width_ == 1; }
  int64_t folded_groups(const SymInt& lanes) const;

 private:
  Shape sample_;
  bool pooled_;
  SymInt batch_, channels_, groups_, width_, size_;
};

}  // namespace batchrules
