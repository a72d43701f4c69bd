#include "batchrules/kernels/softmax.h"

#include "batchrules/kernels/simd/softmax.h"

namespace batchrules::kernels {

Tensors softmax_backward(const Tensor& grad, const Tensor& output, int64_t dim, bool log) {
  const auto dtype = grad.scalar_type();
  if (dtype != at::kFloat && dtype != at::kDouble) return {};
  return with_real_type(grad, [&]<class T>(T) -> Tensors {
    const int64_t lanes = count_lanes({grad, output}), axis = grad.dim() + dim;
    const int64_t outer = c10::multiply_integers(grad.sizes().slice(1, axis - 1));
    const int64_t inner = c10::multiply_integers(grad.sizes().slice(axis + 1));
    const Tensor seed = dense(grad, dtype),
                 probabilities = dense(log ? output.exp() : output, dtype);
    const Tensor result = at::empty(with_lanes(grad, lanes), dtype);
    simd::run(simd::SoftmaxBackward<T>{lanes, outer, grad.size(axis), inner, log, lanes_of<T>(seed),
                                       lanes_of<T>(probabilities), pointer<T>(result)});
    return {result};
  });
}

}  // namespace batchrules::kernels
