// Evenly spaced values between ends that are tensors. As in the loop, the ends give the result
// neither its dtype nor a derivative.
#include <ATen/OpMathType.h>

#include "batchrules/core/rules.h"

namespace batchrules {
namespace {

// (start, end, steps, ...) -> [steps]. logspace has its base next.
void spaced(Call& call) {
  const auto options = call.probe()[0].toTensor().options();
  const ScalarType dtype = options.dtype().toScalarType();
  const auto wide =
      options.dtype(at::isIntegralType(dtype, true) ? at::kDouble : at::toOpMathType(dtype));
  const auto read = [&](const IValue& end) {
    const Tensor value = end.isTensor() ? end.toTensor().detach().to(options)
                                        : at::full({}, end.toScalar(), options);
    return value.to(wide);
  };
  const Tensor start = read(call[0]), end = read(call[1]);
  const int64_t steps = call[2].toInt(), last = std::max<int64_t>(steps - 1, 1);
  const Tensor step = (end - start) / last, counts = at::arange(steps, options.dtype(at::kLong));
  // Each half is measured from its own end, so that both ends are exact.
  const Tensor values = at::where(counts < std::max<int64_t>(steps / 2, 1), start + step * counts,
                                  end - step * (last - counts));
  call.finish({cast(call[3].isDouble() ? at::pow(call[3].toDouble(), values) : values, dtype)});
}

}  // namespace

RULES(rules) {
  rules.handle(Kind::kDecomposition, spaced,
               {"linspace.Tensor_Tensor", "linspace.Tensor_Scalar", "linspace.Scalar_Tensor",
                "logspace.Tensor_Tensor", "logspace.Tensor_Scalar", "logspace.Scalar_Tensor"});
}

}  // namespace batchrules
