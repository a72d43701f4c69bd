#include "batchrules/kernels/tensors.h"

namespace batchrules::kernels {
namespace {

// The strides of dense lanes. Interleaving moves dimension 2 to the end.
at::DimVector dense_strides(at::IntArrayRef sizes, bool interleaved) {
  at::DimVector strides(sizes.size(), 1);
  int64_t step = interleaved ? sizes[2] : 1;
  for (auto dim = std::ssize(sizes) - 1; dim >= 0; --dim) {
    if (interleaved && dim == 2) continue;
    strides[dim] = step;
    step *= sizes[dim];
  }
  return strides;
}

bool has_dense_lanes(const Tensor& tensor, bool interleaved) {
  const auto strides = dense_strides(tensor.sizes(), interleaved);
  for (int64_t dim = 1; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) != 1 && tensor.stride(dim) != strides[dim]) return false;
  }
  return true;
}

}  // namespace

Tensor dense(const Tensor& tensor, at::ScalarType dtype) {
  return dense_images(tensor, dtype, false);
}

bool is_interleaved(const Tensor& images) {
  return images.size(2) > 1 && has_dense_lanes(images, true);
}

Tensor dense_images(const Tensor& images, at::ScalarType dtype, bool interleaved) {
  if (!images.defined()) return images;
  if (images.scalar_type() == dtype && has_dense_lanes(images, interleaved)) return images;
  return empty_images(images.sizes(), dtype, interleaved).copy_(images);
}

Tensor empty_images(at::IntArrayRef sizes, at::ScalarType dtype, bool interleaved) {
  return at::empty_strided(sizes, dense_strides(sizes, interleaved), dtype);
}

}  // namespace batchrules::kernels
