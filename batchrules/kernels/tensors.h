// From tensors to the pointers of the inner loops.
//
// Kernels take plain, non-empty CPU tensors whose shapes agree. Each has a leading dimension of
// lanes: independent problems, L of them, or 1 where all lanes share the tensor. Results have L.
// An absent tensor is undefined, and a kernel that has nothing to gain returns no tensors.
#pragma once

#include <ATen/ATen.h>

#include "batchrules/kernels/simd/support.h"

namespace batchrules::kernels {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// Which of the gradients of the input, the weight and the bias are wanted.
struct Wanted {
  explicit Wanted(int64_t bits) : input(bits & 1), weight(bits & 2), bias(bits & 4) {}
  bool input, weight, bias;
};

inline int64_t count_lanes(at::TensorList tensors) {
  int64_t lanes = 1;
  for (const auto& tensor : tensors)
    lanes = tensor.defined() ? std::max(lanes, tensor.size(0)) : lanes;
  return lanes;
}

inline int64_t lane_stride(const Tensor& tensor) {
  return tensor.size(0) == 1 ? 0 : tensor.stride(0);
}

template <class T>
simd::Lanes<T> lanes_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.const_data_ptr<T>(), lane_stride(tensor)};
}

inline simd::Matrices matrices_of(const Tensor& tensor) {
  return {lanes_of<float>(tensor), tensor.stride(1), tensor.stride(2)};
}

template <class T>
T* pointer(const Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr<T>() : nullptr;
}

// The sizes of `tensor` with `lanes` lanes.
inline at::DimVector with_lanes(const Tensor& tensor, int64_t lanes) {
  at::DimVector sizes(tensor.sizes());
  sizes[0] = lanes;
  return sizes;
}

inline Tensor empty_if(bool wanted, at::IntArrayRef sizes, at::ScalarType dtype) {
  return wanted ? at::empty(sizes, dtype) : Tensor();
}

inline Tensor as_type(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() && tensor.scalar_type() != dtype ? tensor.to(dtype) : tensor;
}

// Of `dtype`, with each lane contiguous. Lanes may lie anywhere.
Tensor dense(const Tensor& tensor, at::ScalarType dtype);

// For images [L, N, C, *S]. Interleaved means that each lane is a contiguous [N, *S, C].
bool is_interleaved(const Tensor& images);
Tensor dense_images(const Tensor& images, at::ScalarType dtype, bool interleaved);
Tensor empty_images(at::IntArrayRef sizes, at::ScalarType dtype, bool interleaved);

// Calls body(T{}) with T the type to compute in: float for the low precisions.
template <class Body>
Tensors with_real_type(const Tensor& tensor, const Body& body) {
  return tensor.scalar_type() == at::kDouble ? body(double{}) : body(float{});
}

inline bool fits_float(const Tensor& tensor) {
  const auto dtype = tensor.scalar_type();
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

// The tasks that the busiest thread gets, and the floats of a vector.
inline int64_t rounds(int64_t tasks) { return simd::ceil_div(tasks, simd::thread_count()); }
inline int64_t vector_floats() { return 4 << static_cast<int>(simd::path()); }

// Whether so many equal tasks keep the threads busy for four fifths of the time.
inline bool keeps_threads_busy(int64_t tasks) {
  return 5 * tasks >= 4 * rounds(tasks) * simd::thread_count();
}

// Products are ours only in float32, and only with wide vectors: elsewhere BLAS does better.
inline bool has_fast_product(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat && simd::path() != simd::Path::kBaseline;
}

}  // namespace batchrules::kernels
