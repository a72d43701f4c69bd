#include "batchrules/kernels/product.h"

#include "batchrules/kernels/simd/product.h"

namespace batchrules::kernels {

Tensor product(const Tensor& a, const Tensor& b, const Tensor& bias) {
  const int64_t lanes = count_lanes({a, b, bias});
  const Tensor c = at::empty({lanes, a.size(1), b.size(2)}, at::kFloat),
               shift = dense(bias, at::kFloat);
  simd::Product p{lanes,
                  a.size(1),
                  a.size(2),
                  b.size(2),
                  matrices_of(a),
                  matrices_of(b),
                  lanes_of<float>(shift),
                  pointer<float>(c)};

  // With b shared, the lanes are more rows, and b is packed once. That is worth a copy of a only
  // if a lane has few rows.
  Tensor rows;
  if (lanes > 1 && p.b.lanes.stride == 0 && p.bias.stride == 0 && a.size(0) == lanes &&
      (p.rows < 64 || a.stride(0) == p.rows * a.stride(1))) {
    rows = a.reshape({1, lanes * p.rows, p.depth});
    p.a = matrices_of(rows);
    p.rows *= std::exchange(p.lanes, 1);
  }
  simd::run(p);
  return c;
}

bool product_pays(const Tensor& a, const Tensor& b) {
  const int64_t depth = b.size(1), columns = b.size(2);
  if (depth == 1) return true;
  const bool shared = b.size(0) == 1;
  // Below 400 multiply-adds, PyTorch's batched product is a scalar loop.
  if (!shared && b.stride(2) == 1 && columns >= 3 && a.size(1) * depth * columns < 400 &&
      simd::is_small_product(a.size(1), depth, columns, vector_floats())) {
    return true;
  }
  // b is packed first, which takes four rows to repay. It takes eight if each lane's b has to be
  // transposed, comes in several blocks, or fills less than half a vector of AVX-512.
  const int64_t rows = a.size(1) * (shared ? a.size(0) : 1);
  const bool dear = !shared && (b.stride(2) != 1 || depth > 384 || columns < 8);
  if (rows < (dear ? 8 : 4) && (!shared || depth * columns > 2048)) return false;
  // MKL takes a stack of dense matrices in one call. On Intel's processors that costs less for each
  // than setting up our tiles, which matters up to about 48 x 48 x 48.
  const auto is_stack = [](const Tensor& t) {
    return t.size(0) >= 64 && (t.is_contiguous() || t.mT().is_contiguous());
  };
  if (simd::is_intel() && rows * depth * columns <= 48 * 48 * 48 &&
      !simd::is_small_product(rows, depth, columns, vector_floats()) && is_stack(a) &&
      is_stack(b)) {
    return false;
  }
  // Vectors run over the columns, and a tile has a fixed cost.
  return (columns >= 4 || depth <= 16) && depth * columns > (shared ? 256 : 16);
}

}  // namespace batchrules::kernels
