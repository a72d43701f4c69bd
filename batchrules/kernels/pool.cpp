#include "batchrules/kernels/pool.h"

#include "batchrules/kernels/simd/pool.h"

namespace batchrules::kernels {

Tensors max_pool(const Tensor& x, const std::vector<int64_t>& options, bool ceil_mode) {
  const int64_t dims = std::ssize(options) / 4, leading = x.dim() - dims;
  const int64_t plane = c10::multiply_integers(x.sizes().slice(leading));
  // PyTorch's kernel for channels-last images is vectorised already.
  if (!fits_float(x) || !x.is_contiguous() || plane > 1 << 22) return {};

  simd::PoolAxis axes[3] = {{1, 1, 1, 1, 0, 1}, {}, {}};
  at::DimVector sizes(x.sizes().slice(0, leading));
  for (int64_t d = 0; d < dims; ++d) {
    auto& a = axes[3 - dims + d];
    a = {x.size(leading + d),  0, options[d], options[dims + d], options[2 * dims + d],
         options[3 * dims + d]};
    const int64_t room = a.input + 2 * a.padding - (a.window - 1) * a.dilation - 1;
    if (room < 0) return {};
    a.output = (room + (ceil_mode ? a.stride - 1 : 0)) / a.stride + 1;
    if (ceil_mode && (a.output - 1) * a.stride >= a.input + a.padding)
      --a.output;  // It would start in the padding.
    sizes.push_back(a.output);
  }
  // A pass over a vector of planes, with its transposes, costs as much as four planes of PyTorch's
  // scalar loop whose windows read each element once.
  const int64_t planes = x.numel() / plane;
  int64_t reads = 1;
  for (int64_t d = 3 - dims; d < 3; ++d) reads *= axes[d].output * axes[d].window;
  if (rounds(simd::ceil_div(planes, vector_floats())) * (3 * plane + reads) >
      rounds(planes) * reads)
    return {};

  const Tensor input = as_type(x, at::kFloat);
  const Tensor y = at::empty(sizes, at::kFloat), indices = at::empty(sizes, at::kLong);
  simd::run(simd::MaxPool{planes, axes[0], axes[1], axes[2], input.const_data_ptr<float>(),
                          pointer<float>(y), pointer<int64_t>(indices)});
  return {as_type(y, x.scalar_type()), indices};
}

}  // namespace batchrules::kernels
