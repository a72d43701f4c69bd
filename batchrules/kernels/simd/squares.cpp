#include "batchrules/kernels/simd/squares.h"

#include "batchrules/kernels/simd/narrow.h"
#include "batchrules/kernels/simd/panel.h"
#include "batchrules/kernels/simd/zeros.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// The products of tokens are symmetric, so only bands from the diagonal down are made.
constexpr int64_t kBand = 2 * kFloats;
constexpr int64_t kFewTokens = 12;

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

double added(const double* terms, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += terms[i];
  return sum;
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

// How many tokens there are up to the last that may share a group with one of the first `width`.
int64_t reached(const int32_t* groups, int64_t count, int64_t width) {
  int32_t low = INT32_MAX, high = -1;
  for (int64_t i = 0; i < width; ++i) {
    if (groups[i] >= 0) low = smaller(low, groups[i]), high = larger(high, groups[i]);
  }
  while (count > width && (groups[count - 1] < low || groups[count - 1] > high)) --count;
  return count;
}

template <class S>
void row_squares(const RowSquares<S>& p) {
  constexpr int64_t kRun = 1 << 15;
  const int64_t runs = ceil_div(p.length, kRun);
  const Scratch<double> sums(p.lanes * runs);
  parallel_for(p.lanes * runs, smaller(p.length, kRun) / 4, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t start = task % runs * kRun;
      const S* values = p.values[task / runs] + start;
      const auto square = [&](int64_t i, auto part) INLINED {
        const Floats value = load(values + i, part);
        return Terms<float>{value * value};
      };
      sums[task] = sum_vectors<float>(smaller(kRun, p.length - start), square).first;
    }
  });
  for (int64_t lane = 0; lane < p.lanes; ++lane) {
    p.squares[lane] = added(sums + lane * runs, runs);
  }
}

float inner_product(Matrix tokens, int64_t i, int64_t j, int64_t length) {
  const float *a = tokens.from(i, 0).data, *b = tokens.from(j, 0).data;
  const auto term = [&](int64_t k, auto part)
                        INLINED { return Terms<float>{load(a + k, part) * load(b + k, part)}; };
  return sum_vectors<float>(length, term).first;
}

// A few tokens would leave most of a band empty, so each pair is multiplied by itself.
void by_pairs(const OuterSquares& p) {
  parallel_for(p.lanes, p.tokens * (p.rows + p.columns), [&](int64_t begin, int64_t end) {
    for (int64_t lane = begin; lane < end; ++lane) {
      const Matrix lefts = in_lane(p.left, lane), rights = in_lane(p.right, lane);
      const Range busy = busy_tokens(p, lane);
      double found[OuterSquares::kSums]{};
      for (int64_t i = busy.first; i < busy.end; ++i) {
        for (int64_t j = busy.first; j <= i; ++j) {
          const float left = inner_product(lefts, i, j, p.rows),
                      right = inner_product(rights, i, j, p.columns), term = left * right;
          found[p.kValue] += (i == j ? 1. : 2.) * term;
          found[p.kAbsolute] += (i == j ? 1. : 2.) * __builtin_fabsf(term);
          if (i != j) continue;
          found[p.kReach] += __builtin_sqrtf(term);
          found[p.kDiagonal] += term;
          found[p.kEnergy] += left + right;
        }
      }
      found[p.kReach] *= found[p.kReach];
      for (int64_t i = 0; i < p.kSums; ++i) p.results[i * p.lanes + lane] = found[i];
    }
  });
}

template <class S>
void weighted_rows(const WeightedRows<S>& p) {
  constexpr int64_t kRun = 2048;  // Its sums stay in the level 1 cache.
  parallel_for(ceil_div(p.length, kRun), p.lanes * kRun / 4, [&](int64_t begin, int64_t end) {
    for (int64_t start = begin * kRun; start < end * kRun; start += kRun) {
      const int64_t count = smaller(kRun, p.length - start);
      float* total = p.total + start;
      clear(total, count);
      for (int64_t lane = 0; lane < p.lanes; ++lane) {
        const S* values = p.values[lane] + start;
        const float weight = p.weights[lane];
        for_vectors<float>(count, [&](int64_t i, auto part) INLINED {
          store(total + i, load(total + i, part) + weight * load(values + i, part), part);
        });
      }
    }
  });
}

}  // namespace

SOLVE_IN(RowSquares, row_squares, float)
SOLVE_IN(RowSquares, row_squares, BFloat16)
SOLVE_IN(RowSquares, row_squares, Half)
SOLVE_IN(WeightedRows, weighted_rows, BFloat16)
SOLVE_IN(WeightedRows, weighted_rows, Half)

template <>
void solve(const OuterSquares& p) {
  constexpr int64_t kSums = OuterSquares::kSums;
  const bool plain = !p.groups && p.left.column_stride == 1 && p.right.column_stride == 1;
  if (plain && p.tokens == 1) {
    float *lefts = p.results, *rights = lefts + p.lanes;
    row_squares<float>({p.lanes, p.rows, p.left.lanes, lefts});
    row_squares<float>({p.lanes, p.columns, p.right.lanes, rights});
    for (int64_t lane = 0; lane < p.lanes; ++lane) {
      const float value = lefts[lane] * rights[lane], energy = lefts[lane] + rights[lane];
      const float sums[kSums] = {value, value, value, value, energy};
      for (int64_t i = 0; i < kSums; ++i) p.results[i * p.lanes + lane] = sums[i];
    }
    return;
  }
  if (plain && p.tokens <= kFewTokens) return by_pairs(p);
  const int64_t bands = ceil_div(p.tokens, kBand), tasks = p.lanes * bands;
  const Scratch<double> sums(kSums * tasks);
  parallel_for(tasks, p.tokens * (p.rows + p.columns), [&](int64_t begin, int64_t end) {
    const Scratch<float> packed(kDepth * kBand), lefts(p.tokens * kBand), rights(p.tokens * kBand);
    Range busy{};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t lane = from_both_ends(task / bands, p.lanes), band = task % bands;
      if (task == begin || band == 0) busy = busy_tokens(p, lane);
      const int64_t top = busy.first + from_both_ends(band, bands) * kBand;
      int64_t count = busy.end - top;
      const int64_t width = smaller(kBand, count);
      double* sum = sums + lane * bands + band;
      for (int64_t i = 0; i < kSums; ++i) sum[i * tasks] = 0;
      if (count <= 0) continue;
      const int32_t* groups = p.groups ? p.groups + lane * p.tokens + top : nullptr;
      if (groups) count = reached(groups, count, width);
      make_band(in_lane(p.left, lane).from(top, 0), count, p.rows, width, packed, lefts);
      make_band(in_lane(p.right, lane).from(top, 0), count, p.columns, width, packed, rights);
      double found[kSums]{};
      for (int64_t i = 0; i < count; ++i) {
        float *left = lefts + i * kBand, *right = rights + i * kBand;
        for (int64_t j = 0; groups && j < width; ++j) {
          const bool meet = groups[j] == groups[i] && groups[i] >= 0;
          left[j] = meet ? left[j] : 0, right[j] = meet ? right[j] : 0;
        }
        Floats terms{}, sizes{};
        for_vectors<float>(width, [&](int64_t j, auto part) INLINED {
          const Floats term = load(left + j, part) * load(right + j, part);
          terms += term, sizes += term < 0 ? -term : term;
        });
        found[p.kValue] += (i < width ? 1. : 2.) * total<float>(terms);
        found[p.kAbsolute] += (i < width ? 1. : 2.) * total<float>(sizes);
        if (i >= width) continue;
        found[p.kReach] += __builtin_sqrtf(left[i] * right[i]);
        found[p.kDiagonal] += left[i] * right[i];
        found[p.kEnergy] += left[i] + right[i];
      }
      for (int64_t i = 0; i < kSums; ++i) sum[i * tasks] = found[i];
    }
  });
  for (int64_t i = 0; i < kSums * p.lanes; ++i) p.results[i] = added(sums + i * bands, bands);
  float* reaches = p.results + p.kReach * p.lanes;
  for (int64_t lane = 0; lane < p.lanes; ++lane) reaches[lane] *= reaches[lane];
}

}  // namespace batchrules::simd::BATCHRULES_ISA
