// Operators for batchrules/_reductions, which has their portable twins. Results are float32.
#include "batchrules/kernels/simd/reductions.h"

#include <torch/library.h>

#include "batchrules/kernels/product.h"
#include "batchrules/kernels/simd/norm.h"
#include "batchrules/kernels/simd/product.h"
#include "batchrules/kernels/simd/squares.h"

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

// The inner loops have types of their own for 16 bits.
template <class S>
simd::Lanes<S> rows_of(const Tensor& rows) {
  return {static_cast<const S*>(rows.const_data_ptr()), lane_stride(rows)};
}

// [B, *] -> [B]
Tensor row_squares(const Tensor& given) {
  TORCH_INTERNAL_ASSERT(fits_float(given));
  const Tensor rows = dense(given.flatten(1), given.scalar_type()),
               squares = at::empty({rows.size(0)}, at::kFloat);
  const auto run = [&]<class S>(S) {
    simd::run(
        simd::RowSquares<S>{rows.size(0), rows.size(1), rows_of<S>(rows), pointer<float>(squares)});
  };
  rows.itemsize() == 4              ? run(float{})
  : rows.scalar_type() == at::kHalf ? run(simd::Half{})
                                    : run(simd::BFloat16{});
  return squares;
}

// [B, N] of 16 bits and [B] -> [N]
Tensor weighted_rows(const Tensor& given, const Tensor& given_weights) {
  TORCH_INTERNAL_ASSERT(fits_float(given) && given.itemsize() == 2);
  const Tensor rows = dense(given, given.scalar_type()), weights = given_weights.contiguous(),
               total = at::empty({rows.size(1)}, at::kFloat);
  const auto run = [&]<class S>(S) {
    simd::run(simd::WeightedRows<S>{rows.size(0), rows.size(1), rows_of<S>(rows),
                                    weights.const_data_ptr<float>(), pointer<float>(total)});
  };
  rows.scalar_type() == at::kHalf ? run(simd::Half{}) : run(simd::BFloat16{});
  return total;
}

// [B, T, R], [B, T, C] and perhaps [B, T] -> [5, B]
Tensor outer_squares(const Tensor& left, const Tensor& right,
                     const std::optional<Tensor>& given_groups) {
  const Tensor groups = given_groups ? given_groups->to(at::kInt).contiguous() : Tensor();
  const Tensor results = at::empty({simd::OuterSquares::kSums, left.size(0)}, at::kFloat);
  simd::run(simd::OuterSquares{left.size(0), left.size(1), left.size(2), right.size(2),
                               matrices_of(left), matrices_of(right), pointer<float>(results),
                               pointer<int32_t>(groups)});
  return results;
}

// total [R, C] (+)= the sum over b of weights[b] * left[b]^T right[b], for [B, T, R] and [B, T, C].
void weighted_product(const Tensor& total, const Tensor& left, const Tensor& right,
                      const Tensor& weights, bool accumulate) {
  TORCH_INTERNAL_ASSERT(total.is_contiguous());
  const int64_t depth = left.size(0) * left.size(1);
  const Tensor a = left.reshape({1, depth, left.size(2)}).transpose(1, 2),
               b = right.reshape({1, depth, right.size(2)}),
               scales = weights.unsqueeze(1).expand({-1, left.size(1)}).contiguous();
  if (depth && has_fast_product(a) && product_pays(a, b)) {
    return simd::run(simd::Product{1,
                                   a.size(1),
                                   depth,
                                   b.size(2),
                                   matrices_of(a),
                                   matrices_of(b),
                                   {},
                                   pointer<float>(total),
                                   scales.const_data_ptr<float>(),
                                   accumulate});
  }
  const bool narrow = a.size(1) < b.size(2);
  total.addmm_(narrow ? a[0] * scales.view(-1) : a[0], narrow ? b[0] : b[0] * scales.view({-1, 1}),
               accumulate);
}

// Images [N, C, S] and places in their planes [P, F] -> [N, P, C, F].
Tensor patches(const Tensor& given, const Tensor& sources) {
  TORCH_INTERNAL_ASSERT(sources.is_contiguous());
  const Tensor images = given.contiguous(),
               result = at::empty({given.size(0), sources.size(0), given.size(1), sources.size(1)},
                                  at::kFloat);
  simd::run(simd::Patches{images.size(0), images.size(1), images.size(2), sources.size(0),
                          sources.size(1), images.const_data_ptr<float>(),
                          sources.const_data_ptr<int64_t>(), pointer<float>(result)});
  return result;
}

// Indices [B, T] and rows [B, T, C] -> the same, with no index twice in a sample.
Tensors coalesce(const Tensor& given_indices, const Tensor& given_rows) {
  const Tensor indices = dense(given_indices, at::kLong), rows = dense(given_rows, at::kFloat),
               distinct = at::empty(indices.sizes(), at::kLong),
               sums = at::empty(rows.sizes(), at::kFloat);
  simd::run(simd::Coalesce{rows.size(0), rows.size(1), rows.size(2), lanes_of<int64_t>(indices),
                           lanes_of<float>(rows), pointer<int64_t>(distinct),
                           pointer<float>(sums)});
  return {distinct, sums};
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
  library.def("_row_squares(Tensor rows) -> Tensor");
  library.def("_outer_squares(Tensor left, Tensor right, Tensor? groups=None) -> Tensor");
  library.def("_weighted_rows(Tensor rows, Tensor weights) -> Tensor");
  library.def(
      "_weighted_product(Tensor(a!) total, Tensor left, Tensor right, Tensor weights, "
      "bool accumulate) -> ()");
  library.def("_cut_patches(Tensor images, Tensor sources) -> Tensor");
  library.def("_coalesce(Tensor indices, Tensor rows) -> Tensor[]");
  library.impl("_row_squares", c10::DispatchKey::CPU, row_squares);
  library.impl("_weighted_rows", c10::DispatchKey::CPU, weighted_rows);
  library.impl("_outer_squares", c10::DispatchKey::CPU, outer_squares);
  library.impl("_weighted_product", c10::DispatchKey::CPU, weighted_product);
  library.impl("_cut_patches", c10::DispatchKey::CPU, patches);
  library.impl("_coalesce", c10::DispatchKey::CPU, coalesce);
  library.impl("_add_sketch", c10::DispatchKey::CPU, add_sketch);
  library.impl("_add_sketch_of_product", c10::DispatchKey::CPU, add_sketch_of_product);
  library.impl("_table_products", c10::DispatchKey::CPU, table_products);
}

}  // namespace batchrules::kernels
