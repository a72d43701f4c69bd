// Products of bfloat16 matrices that are summed and returned in float32. PyTorch has them only on
// CUDA, but its x86 builds carry MKL's, which runs on the matrix unit.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include "batchrules/kernels/tensors.h"

extern "C" [[gnu::weak, gnu::visibility("default")]] void cblas_gemm_bf16bf16f32(
    int layout, int form_a, int form_b, int m, int n, int k, float alpha, const void* a,
    int pitch_a, const void* b, int pitch_b, float beta, float* c, int pitch_c);

namespace batchrules::kernels {
namespace {

constexpr int kRowMajor = 101, kUpright = 111, kTransposed = 112;

// Matrices [L, M, N] as BLAS takes them: by rows or by columns, with a pitch.
struct BlasMatrices {
  explicit BlasMatrices(const Tensor& given) {
    const auto by_rows = [](const Tensor& each) {
      return each.stride(2) == 1 && each.stride(1) >= each.size(2) && each.stride(1) <= INT32_MAX;
    };
    if (by_rows(given) || by_rows(given.mT())) {
      form = by_rows(given) ? kUpright : kTransposed;
      tensor = form == kUpright ? given : given.mT();
    } else {
      tensor = at::empty(given.sizes(), given.options()).copy_(given);
    }
  }

  const void* operator[](int64_t lane) const { return lanes_of<at::BFloat16>(tensor)[lane]; }

  Tensor tensor;
  int form = kUpright;
};

// [L or 1, M, K] x [L or 1, K, N] -> [L, M, N]
Tensor bfloat16_product(const Tensor& left, const Tensor& right) {
  const int64_t lanes = left.size(0) == 1 ? right.size(0) : left.size(0);
  const int64_t rows = left.size(1), depth = left.size(2), columns = right.size(2);
  if (!cblas_gemm_bf16bf16f32 || !left.numel() || !right.numel() ||
      std::max({rows, depth, columns}) > INT32_MAX) {
    return at::matmul(left.to(at::kFloat), right.to(at::kFloat));
  }
  const BlasMatrices a(left), b(right);
  const Tensor c = at::empty({lanes, rows, columns}, at::kFloat);
  const auto multiply = [&](int64_t begin, int64_t end) {
    for (int64_t lane = begin; lane < end; ++lane) {
      cblas_gemm_bf16bf16f32(kRowMajor, a.form, b.form, rows, columns, depth, 1, a[lane],
                             a.tensor.stride(1), b[lane], b.tensor.stride(1), 0,
                             pointer<float>(c) + lane * rows * columns, columns);
    }
  };
  // With few lanes, MKL divides each product among the threads.
  keeps_threads_busy(lanes) ? at::parallel_for(0, lanes, 1, multiply) : multiply(0, lanes);
  return c;
}

bool multiplies_bfloat16() {
  return cblas_gemm_bf16bf16f32 && simd::path() == simd::Path::kAvx512 && simd::has_matrix_unit();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(batchrules, library) {
  library.def("_multiplies_bfloat16() -> bool", multiplies_bfloat16);
  library.def("_bfloat16_product(Tensor left, Tensor right) -> Tensor");
  library.impl("_bfloat16_product", c10::DispatchKey::CPU, bfloat16_product);
}

}  // namespace batchrules::kernels
