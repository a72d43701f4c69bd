#include "batchrules/layers/channel_norm_views.h"

namespace batchrules {

Grouping::Grouping(const Tensor& x, int64_t groups)
    : sample_(x.sym_sizes().slice(1).vec()),
      pooled_(groups == 0),
      batch_(sample_[0]),
      channels_(sample_[1]),
      groups_(pooled_ ? channels_ : SymInt(groups)),
      width_(pooled_ ? SymInt(1) : channels_ / groups_),
      size_(product(x.sym_sizes().slice(3))) {}

Tensor Grouping::images(const Tensor& tensor) const {
  return tensor.reshape_symint({tensor.sym_size(0), batch_, groups_, width_, size_});
}

Tensor Grouping::parameter(const Tensor& tensor) const {
  if (!tensor.defined()) return tensor;
  return tensor.reshape_symint({tensor.sym_size(0), 1, groups_, width_, 1});
}

Tensor Grouping::statistic(const Tensor& tensor) const {
  return tensor.reshape_symint({tensor.sym_size(0), pooled_ ? 1 : batch_, groups_, 1, 1});
}

Tensor Grouping::as_images(const Tensor& tensor) const {
  return tensor.reshape_symint(concat({tensor.sym_size(0)}, sample_));
}

Tensor Grouping::as_statistic(const Tensor& tensor, const SymInt& lanes) const {
  return tensor.reshape_symint(pooled_ ? Shape{lanes, channels_} : Shape{lanes, batch_, groups_});
}

// The number of groups is a plain integer, which would fix a symbolic batch size.
bool Grouping::can_fold(const SymInt& lanes) const {
  return product(sample_) != 0 && (by_channel() || !(lanes * batch_).is_symbolic());
}

Tensor Grouping::fold(const Tensor& images, const SymInt& lanes) const {
  const Tensor all = expand_lanes(images, lanes);
  if (pooled_) return all.transpose(0, 1).reshape_symint({batch_, lanes * channels_, size_});
  return all.reshape_symint({1, lanes * batch_ * channels_, size_}).contiguous();
}

Tensor Grouping::unfold(const Tensor& folded, const SymInt& lanes) const {
  if (!folded.defined()) return folded;
  Shape sizes = concat({lanes}, sample_);
  if (!pooled_) return folded.reshape_symint(sizes);
  std::swap(sizes[0], sizes[1]);
  // The loop's samples are contiguous, and users go on to view them.
  return folded.reshape_symint(sizes).transpose(0, 1).contiguous();
}

// Contiguous, because the CPU kernel of batch norm's backward misreads a strided weight.
Tensor Grouping::fold_parameter(const Tensor& tensor, const SymInt& lanes) const {
  if (!tensor.defined()) return tensor;
  return tensor.unsqueeze(1)
      .expand_symint({lanes, pooled_ ? 1 : batch_, channels_})
      .flatten()
      .contiguous();
}

Tensor Grouping::unfold_parameter_gradient(const Tensor& folded, const SymInt& lanes) const {
  if (!folded.defined()) return folded;
  if (pooled_ || batch_ == 1) return folded.reshape_symint({lanes, channels_});
  return folded.reshape_symint({lanes, batch_, channels_}).sum(1);
}

int64_t Grouping::folded_groups(const SymInt& lanes) const {
  return (lanes * batch_ * groups_).guard_int(__FILE__, __LINE__);
}

}  // namespace batchrules
