// Operators for batchrules/_reductions, which has their portable twins. All floats are float32.
#include "batchrules/kernels/simd/reductions.h"

#include <torch/library.h>

#include "batchrules/kernels/tensors.h"

namespace batchrules::kernels {
namespace {

// rings [L, k], values [L or 1, R, C], the rows' buckets and signs [L or 1, R].
void add_sketch(const Tensor& rings, const Tensor& values, const Tensor& row_buckets,
                const Tensor& row_signs, const Tensor& column_starts, const Tensor& column_signs) {
  TORCH_INTERNAL_ASSERT(rings.is_contiguous() && column_starts.is_contiguous() &&
                        column_signs.is_contiguous());
  const Tensor rows = dense(values, at::kFloat), signs = dense(row_signs, at::kFloat),
               buckets = dense(row_buckets, at::kLong);
  simd::run(simd::Sketch{rings.size(0), rows.size(1), rows.size(2), rings.size(1),
                         lanes_of<float>(rows), lanes_of<float>(signs), lanes_of<int64_t>(buckets),
                         column_starts.const_data_ptr<int64_t>(),
                         column_signs.const_data_ptr<float>(), pointer<float>(rings)});
}

// rings [L, k], left [L or 1, T, R], right [L or 1, T, C], the rows' buckets and signs [R].
void add_sketch_of_product(const Tensor& rings, const Tensor& left, const Tensor& right,
                           const Tensor& row_buckets, const Tensor& row_signs,
                           const Tensor& column_starts, const Tensor& column_signs) {
  for (const auto& each : {rings, row_buckets, row_signs, column_starts, column_signs}) {
    TORCH_INTERNAL_ASSERT(each.is_contiguous());
  }
  const Tensor a = dense(left, at::kFloat), b = dense(right, at::kFloat),
               order = row_buckets.argsort(/*stable=*/true, /*dim=*/0);
  simd::run(simd::SketchOfProduct{
      rings.size(0), a.size(1), a.size(2), b.size(2), rings.size(1), lanes_of<float>(a),
      lanes_of<float>(b), order.const_data_ptr<int64_t>(), row_buckets.const_data_ptr<int64_t>(),
      column_starts.const_data_ptr<int64_t>(), row_signs.const_data_ptr<float>(),
      column_signs.const_data_ptr<float>(), pointer<float>(rings)});
}

struct SortedRows {
  SortedRows(const Tensor& indices, const Tensor& rows)
      : indices(indices.contiguous()),
        order(indices.flatten().argsort()),
        rows(rows.contiguous()) {}

  operator simd::TableRows() const {
    return {indices.size(0), indices.size(1), indices.const_data_ptr<int64_t>(),
            order.const_data_ptr<int64_t>(), rows.const_data_ptr<float>()};
  }

  Tensor indices, order, rows;
};

// Indices [A, T] with rows [A, T, D], and likewise of B samples -> [A, B]. Index -1 is skipped.
Tensor table_products(const Tensor& indices_a, const Tensor& rows_a, const Tensor& indices_b,
                      const Tensor& rows_b) {
  const SortedRows a(indices_a, rows_a), b = indices_b.is_same(indices_a) && rows_b.is_same(rows_a)
                                                 ? a
                                                 : SortedRows(indices_b, rows_b);
  const Tensor products = at::zeros({indices_a.size(0), indices_b.size(0)}, at::kFloat);
  simd::run(simd::TableProducts{a, b, rows_a.size(2), pointer<float>(products)});
  return products;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(batchrules, library) {
  library.def(
      "_add_sketch(Tensor(a!) rings, Tensor values, Tensor row_buckets, Tensor row_signs, "
      "Tensor column_starts, Tensor column_signs) -> ()");
  library.def(
      "_add_sketch_of_product(Tensor(a!) rings, Tensor left, Tensor right, Tensor row_buckets, "
      "Tensor row_signs, Tensor column_starts, Tensor column_signs) -> ()");
  library.def(
      "_table_products(Tensor indices_a, Tensor rows_a, Tensor indices_b, Tensor rows_b) -> "
      "Tensor");
  library.impl("_add_sketch", c10::DispatchKey::CPU, add_sketch);
  library.impl("_add_sketch_of_product", c10::DispatchKey::CPU, add_sketch_of_product);
  library.impl("_table_products", c10::DispatchKey::CPU, table_products);
}

}  // namespace batchrules::kernels
