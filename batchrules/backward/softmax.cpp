#include "batchrules/kernels/softmax.h"

#include "batchrules/core/fused.h"
#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

Tensor by_pytorch(const Tensor& grad, const Tensor& output, int64_t dim, ScalarType dtype,
                  bool log) {
  return (log ? at::_log_softmax_backward_data : at::_softmax_backward_data)(grad, output, dim,
                                                                             dtype);
}

Tensors portable(const Tensor& grad, const Tensor& output, int64_t dim, bool log) {
  const SymInt lanes = count_lanes({grad, output});
  return {by_pytorch(expand_lanes(grad, lanes), expand_lanes(output, lanes), dim,
                     grad.scalar_type(), log)};
}

// For an output that the samples share, as in jacrev. PyTorch's kernel would copy it B times.
const Fused of_shared({.name = "softmax_backward",
                       .arguments = "Tensor grad, Tensor output, int dim, bool log",
                       .outputs = 1,
                       .kernel = Fused::typed<kernels::softmax_backward>,
                       .portable = Fused::typed<portable>});

// [B, *S] -> [B, *S]. A sample without dimensions is a row of one element.
template <bool log>
Batched along_dim(const Batched& grad, const Batched& output, int64_t dim, ScalarType input_dtype) {
  const Batched grads = grad.at_least_1d(), rows = output.at_least_1d();
  RULE_EXPECT(grads.sizes() == rows.sizes(), "the gradient must have the output's shape");
  dim = c10::maybe_wrap_dim(dim, rows.dim()) - rows.dim();
  const bool shared =
      !output.batched() && grad.dtype() == input_dtype && output.dtype() == input_dtype;
  const Tensor result = shared
                            ? of_shared.call({grads.lanes(), rows.lanes(), dim, log}, true)[0]
                            : by_pytorch(grads.expanded(), rows.expanded(), dim, input_dtype, log);
  return Batched::first(grad.dim() == 0 ? result.squeeze(-1) : result);
}

}  // namespace

RULES(rules) {
  rules.add<along_dim<false>>("_softmax_backward_data");
  rules.add<along_dim<true>>("_log_softmax_backward_data");
}

}  // namespace batchrules
