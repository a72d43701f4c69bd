#include "batchrules/kernels/table_gradient.h"

#include <ATen/Parallel.h>

#include <cstring>

#include "batchrules/kernels/simd/support.h"

namespace batchrules::kernels {

struct TableGradient {};  // Names its counter.
namespace {

// A block of the result is zeroed and then added to while it is in the cache.
constexpr int64_t kBlockBytes = 256 << 10;

template <class T>
struct Lanes {
  Lanes(const at::Tensor& given, at::ScalarType dtype) {
    if (!given.defined()) return;
    tensor = (given.stride(0) == 0 ? given.narrow(0, 0, 1) : given).to(dtype).contiguous();
    data = tensor.const_data_ptr<T>();
    stride = tensor.size(0) == 1 ? 0 : tensor.stride(0);
  }
  const T* operator[](int64_t lane) const { return data ? data + lane * stride : nullptr; }

  at::Tensor tensor;
  const T* data = nullptr;
  int64_t stride = 0;
};

template <class T>
void add_row(T* __restrict to, const T* __restrict from, T scale, int64_t width) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) to[i] = to[i] + scale * from[i];
}

template <class T>
void fill(const at::Tensor& result, const Lanes<T>& grad, const Lanes<int64_t>& indices,
          const Lanes<int64_t>& sources, const Lanes<T>& scales, int64_t padding) {
  const int64_t lanes = result.size(0), rows = result.size(1), width = result.size(2);
  const int64_t entries = indices.tensor.size(1), grad_rows = grad.tensor.size(1);
  const int64_t table_bytes = rows * width * sizeof(T);
  // Each block reads all of its lane's indices, so there are no more blocks than that is worth.
  const int64_t blocks = std::clamp<int64_t>(
      std::min(table_bytes / kBlockBytes, table_bytes / (64 * entries)), 1, rows);
  const int64_t grain = std::max<int64_t>(1, kBlockBytes * blocks / table_bytes);
  T* const out = result.mutable_data_ptr<T>();

  at::parallel_for(0, lanes * blocks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t lane = task / blocks, block = task % blocks;
      const int64_t low = rows * block / blocks, high = rows * (block + 1) / blocks;
      T* const table = out + lane * rows * width;
      std::memset(static_cast<void*>(table + low * width), 0, (high - low) * width * sizeof(T));
      const int64_t *index = indices[lane], *source = sources[lane];
      const T *from = grad[lane], *scale = scales[lane];
      for (int64_t j = 0; j < entries; ++j) {
        if (index[j] < low || index[j] >= high || index[j] == padding) continue;
        const int64_t row = source ? source[j] : j;
        if (row < 0 || row >= grad_rows) continue;
        add_row(table + index[j] * width, from + row * width, scale ? scale[j] : T(1), width);
      }
    }
  });
}

}  // namespace

at::Tensor table_gradient(const at::Tensor& grad, const at::Tensor& indices,
                          const at::Tensor& sources, const at::Tensor& scales, int64_t lanes,
                          int64_t rows, int64_t padding) {
  const auto dtype = grad.scalar_type();
  const at::Tensor result = at::empty({lanes, rows, grad.size(2)}, grad.options());
  if (result.numel() == 0) return result;
  simd::count_run(simd::kCounter<TableGradient>);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "table_gradient", [&] {
    fill<scalar_t>(result, {grad, dtype}, {indices, at::kLong}, {sources, at::kLong},
                   {scales, dtype}, padding);
  });
  return result;
}

}  // namespace batchrules::kernels
