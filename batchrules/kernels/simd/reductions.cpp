#include "batchrules/kernels/simd/reductions.h"

#include <algorithm>
#include <compare>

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

constexpr int kTileVectors = 8;
constexpr int64_t kTile = kTileVectors * kFloats;

// line[place[i] + j] = the sum of scales[i] * pattern[j], for rising places and j < count. Each
// tile of the line is summed in registers, so the pattern has a tile of zeros on each side.
void convolve(const int64_t* places, const float* scales, int64_t rows, const float* pattern,
              int64_t count, float* line, int64_t length) {
  for (int64_t at = 0, first = 0, end = 0; at < length; at += kTile) {
    while (first < rows && places[first] + count <= at) ++first;
    while (end < rows && places[end] < at + kTile) ++end;
    Floats sums[kTileVectors]{};
    for (int64_t i = first; i < end; ++i) {
      const float* from = pattern + (at - places[i]);
      UNROLL for (int v = 0; v < kTileVectors; ++v) sums[v] += scales[i] * load(from + v * kFloats);
    }
    UNROLL for (int v = 0; v < kTileVectors; ++v) store(line + at + v * kFloats, sums[v]);
  }
}

void add_around(float* ring, int64_t buckets, int64_t start, const float* line, int64_t length) {
  for (int64_t count; length > 0; line += count, length -= count, start = 0) {
    count = smaller(length, buckets - start);
    for_vectors<float>(count, [&](int64_t j, auto part) INLINED {
      store(ring + start + j, load(ring + start + j, part) + load(line + j, part), part);
    });
  }
}

}  // namespace

template <>
void solve(const SketchOfProduct& p) {
  const int64_t longest = smaller(p.buckets, p.columns);
  const Scratch<int64_t> places(p.rows);
  for (int64_t i = 0; i < p.rows; ++i) places[i] = p.row_buckets[p.order[i]];
  parallel_for(p.lanes, p.terms * p.rows * p.columns, [&](int64_t begin, int64_t end) {
    const Scratch<float> scales(p.rows), padded(longest + 2 * kTile),
        line(p.buckets + longest + kTile);
    float* pattern = padded + kTile;
    clear<float>(padded, kTile);
    for (int64_t task = begin * p.terms; task < end * p.terms; ++task) {
      const int64_t lane = task / p.terms, term = task % p.terms;
      const float *left = p.left[lane] + term * p.rows, *right = p.right[lane] + term * p.columns;
      for (int64_t i = 0; i < p.rows; ++i) scales[i] = left[p.order[i]] * p.row_signs[p.order[i]];
      for (int64_t run = 0, first = 0; first < p.columns; ++run, first += p.buckets) {
        const int64_t count = smaller(p.buckets, p.columns - first), length = p.buckets + count;
        clear(pattern, count + kTile);
        add_signed(pattern, right + first, p.column_signs + first, 1, count);
        convolve(places, scales, p.rows, pattern, count, line, length);
        add_around(p.rings + lane * p.buckets, p.buckets, p.column_starts[run], line, length);
      }
    }
  });
}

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
void solve(const Patches& p) {
  parallel_for(p.count * p.places, p.channels * p.taps, [&](int64_t begin, int64_t end) {
    const int64_t channels = p.channels, taps = p.taps, plane = p.plane;
    for (int64_t row = begin; row < end; ++row) {
      const float* image = p.images + row / p.places * channels * plane;
      const int64_t* sources = p.sources + row % p.places * taps;
      float* patch = p.patches + row * channels * taps;
      clear(patch, channels * taps);  // In order, which also brings it to the cache.
      for (int64_t tap = 0; tap < taps; ++tap) {
        if (sources[tap] < 0) continue;
        const float* from = image + sources[tap];
        for (int64_t c = 0; c < channels; ++c) patch[c * taps + tap] = from[c * plane];
      }
    }
  });
}

template <>
void solve(const Coalesce& p) {
  parallel_for(p.lanes, p.each * p.width, [&](int64_t begin, int64_t end) {
    struct Use {
      int64_t index, entry;
      auto operator<=>(const Use&) const = default;
    };
    const Scratch<Use> uses(p.each);
    for (int64_t lane = begin; lane < end; ++lane) {
      for (int64_t i = 0; i < p.each; ++i) uses[i] = {p.indices[lane][i], i};
      std::sort(&uses[0], uses + p.each);
      int64_t *distinct = p.distinct + lane * p.each, used = 0;
      float* sums = p.sums + lane * p.each * p.width;
      for (int64_t i = 0; i < p.each; ++i) {
        const auto [index, entry] = uses[i];
        if (index < 0) continue;
        const bool repeated = used && distinct[used - 1] == index;
        if (!repeated) distinct[used++] = index;
        const float* row = p.rows[lane] + entry * p.width;
        float* sum = sums + (used - 1) * p.width;
        for_vectors<float>(p.width, [&](int64_t j, auto part) INLINED {
          store(sum + j, load(row + j, part) + (repeated ? load(sum + j, part) : Floats{}), part);
        });
      }
      clear(sums + used * p.width, (p.each - used) * p.width);
      while (used < p.each) distinct[used++] = -1;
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
