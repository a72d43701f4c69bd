#include "batchrules/kernels/simd/reductions.h"

#include "batchrules/kernels/simd/vector.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

INLINE void add_signed(float* to, const float* values, const float* signs, float sign,
                       int64_t count) {
  for_vectors<float>(count, [&](int64_t j, auto part) INLINED {
    store(to + j, load(to + j, part) + sign * load(signs + j, part) * load(values + j, part), part);
  });
}

INLINE float inner_product(const float* a, const float* b, int64_t count) {
  Floats sums{};
  for_vectors<float>(
      count, [&](int64_t j, auto part) INLINED { sums += load(a + j, part) * load(b + j, part); });
  return total<float>(sums);
}

}  // namespace

template <>
void solve(const Sketch& p) {
  parallel_for(p.lanes, p.rows * p.columns, [&](int64_t begin, int64_t end) {
    for (int64_t lane = begin; lane < end; ++lane) {
      float* ring = p.rings + lane * p.buckets;
      for (int64_t row = 0; row < p.rows; ++row) {
        const float sign = p.row_signs[lane][row];
        for (int64_t run = 0, left = 0; left < p.columns; ++run, left += p.buckets) {
          const float *values = p.values[lane] + row * p.columns + left,
                      *signs = p.column_signs + left;
          int64_t start = p.row_buckets[lane][row] + p.column_starts[run];
          if (start >= p.buckets) start -= p.buckets;
          const int64_t count = smaller(p.buckets, p.columns - left),
                        head = smaller(count, p.buckets - start);
          add_signed(ring + start, values, signs, sign, head);
          add_signed(ring, values + head, signs + head, sign, count - head);
        }
      }
    }
  });
}

template <>
void solve(const TableProducts& p) {
  const TableRows &a = p.a, &b = p.b;
  const int64_t a_count = a.samples * a.each, b_count = b.samples * b.each;
  // The rows of b in the order of their indices, so that those of one index are read in a run.
  const Scratch<float> sorted(b_count * p.width);
  const Scratch<int64_t> owners(b_count);
  for (int64_t j = 0; j < b_count; ++j) {
    std::memcpy(sorted + j * p.width, b.rows + b.order[j] * p.width, p.width * sizeof(float));
    owners[j] = b.order[j] / b.each;
  }
  // Each thread takes some samples of a through both sorted lists.
  parallel_for(a.samples, b_count * p.width / 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = 0, first = 0; i < a_count; ++i) {
      const int64_t entry = a.order[i], sample = entry / a.each, index = a.indices[entry];
      if (sample < begin || sample >= end || index < 0) continue;
      while (first < b_count && b.indices[b.order[first]] < index) ++first;
      for (int64_t j = first; j < b_count && b.indices[b.order[j]] == index; ++j) {
        p.products[sample * b.samples + owners[j]] +=
            inner_product(a.rows + entry * p.width, sorted + j * p.width, p.width);
      }
    }
  });
}

}  // namespace batchrules::simd::BATCHRULES_ISA
