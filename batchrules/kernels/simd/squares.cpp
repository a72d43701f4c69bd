#include "batchrules/kernels/simd/squares.h"

#include "batchrules/kernels/simd/panel.h"
#include "batchrules/kernels/simd/zeros.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// The products of tokens are symmetric, so only bands from the diagonal down are made.
constexpr int64_t kBand = 2 * kFloats;

// band[i * kBand + j] = the inner product of tokens i and j, for j < width.
void make_band(Matrix tokens, int64_t count, int64_t length, int64_t width, float* packed,
               float* band) {
  const int64_t block = even_block(length, kDepth, kFloats);
  for (int64_t k = 0; k < length; k += block) {
    const Packed b{packed, smaller(block, length - k), width};
    b.fill(tokens.from(0, k).transposed());
    multiply(tokens.from(0, k), count, b.depth, b, width, band, kBand, k > 0);
  }
}

// Bands get shorter, as do the samples of a sorted batch. In this order threads get equal work.
int64_t from_both_ends(int64_t turn, int64_t count) {
  return turn % 2 ? count - 1 - turn / 2 : turn / 2;
}

struct Range {
  int64_t first, end;
};

// A lane's tokens, less those at either end that add nothing.
Range busy_tokens(const OuterSquares& p, int64_t lane) {
  const Matrix left = in_lane(p.left, lane), right = in_lane(p.right, lane);
  const auto is_idle = [&](int64_t token) {
    return left.column_stride == 1 && right.column_stride == 1 &&
           is_zero(left.from(token, 0).data, p.rows) &&
           is_finite(right.from(token, 0).data, p.columns);
  };
  Range busy{0, p.tokens};
  while (busy.end > 0 && is_idle(busy.end - 1)) --busy.end;
  while (busy.first < busy.end && is_idle(busy.first)) ++busy.first;
  return busy;
}

}  // namespace

template <>
void solve(const RowSquares& p) {
  constexpr int64_t kRun = 1 << 15;
  const int64_t runs = ceil_div(p.length, kRun);
  const Scratch<double> sums(p.lanes * runs);
  parallel_for(p.lanes * runs, smaller(p.length, kRun) / 4, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t start = task % runs * kRun;
      const float* values = p.values[task / runs] + start;
      const auto square = [&](int64_t i, auto part) INLINED {
        const Floats value = load(values + i, part);
        return Terms<float>{value * value};
      };
      sums[task] = sum_vectors<float>(smaller(kRun, p.length - start), square).first;
    }
  });
  clear(p.squares, p.lanes);
  for (int64_t task = 0; task < p.lanes * runs; ++task) p.squares[task / runs] += sums[task];
}

template <>
void solve(const OuterSquares& p) {
  if (p.tokens == 1 && p.left.column_stride == 1 && p.right.column_stride == 1) {
    double *value = p.results, *reach = value + p.lanes, *hidden = reach + p.lanes;
    solve(RowSquares{p.lanes, p.rows, p.left.lanes, value});
    solve(RowSquares{p.lanes, p.columns, p.right.lanes, reach});
    for (int64_t lane = 0; lane < p.lanes; ++lane) {
      const double left = value[lane], right = reach[lane];
      value[lane] = left * right, reach[lane] = __builtin_sqrt(left * right);
      hidden[lane] = left * p.columns + right * p.rows;
    }
    return;
  }
  const int64_t bands = ceil_div(p.tokens, kBand), tasks = p.lanes * bands;
  const Scratch<double> sums(3 * tasks);
  parallel_for(tasks, p.tokens * (p.rows + p.columns), [&](int64_t begin, int64_t end) {
    const Scratch<float> packed(kDepth * kBand), lefts(p.tokens * kBand), rights(p.tokens * kBand);
    Range busy{};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t lane = from_both_ends(task / bands, p.lanes), band = task % bands;
      if (task == begin || band == 0) busy = busy_tokens(p, lane);
      const int64_t top = busy.first + from_both_ends(band, bands) * kBand;
      const int64_t count = busy.end - top, width = smaller(kBand, count);
      double* sum = sums + lane * bands + band;
      sum[0] = sum[tasks] = sum[2 * tasks] = 0;
      if (count <= 0) continue;
      make_band(in_lane(p.left, lane).from(top, 0), count, p.rows, width, packed, lefts);
      make_band(in_lane(p.right, lane).from(top, 0), count, p.columns, width, packed, rights);
      double value = 0, reach = 0, hidden = 0;
      for (int64_t i = 0; i < count; ++i) {
        const float *left = lefts + i * kBand, *right = rights + i * kBand;
        Floats terms{};
        for_vectors<float>(width, [&](int64_t j, auto part) INLINED {
          terms += load(left + j, part) * load(right + j, part);
        });
        value += (i < width ? 1. : 2.) * total<float>(terms);
        if (i >= width) continue;
        reach += __builtin_sqrtf(left[i] * right[i]);
        hidden += 1. * left[i] * p.columns + 1. * right[i] * p.rows;
      }
      sum[0] = value, sum[tasks] = reach, sum[2 * tasks] = hidden * p.tokens;
    }
  });
  clear(p.results, 3 * p.lanes);
  for (int64_t i = 0; i < 3 * tasks; ++i) p.results[i / bands] += sums[i];
}

}  // namespace batchrules::simd::BATCHRULES_ISA
