#include "batchrules/kernels/simd/panel.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// Rows first, ..., first + Rows - 1, with every sum in a register. What c holds is added last, so
// that small terms are not rounded against it one by one.
template <int Rows, int Vectors>
INLINE void multiply_tile(const Panel& p, int64_t first_row) {
  const Part last = first<float>(p.width - (Vectors - 1) * kFloats);
  const auto fetch = [&](const float* row, int v) INLINED {
    return v + 1 < Vectors ? load(row + v * kFloats) : load(row + v * kFloats, last);
  };
  const float* a[Rows];
  Floats sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) {
    a[r] = p.a + p.a_rows[first_row + r];
    const float *c = p.c + p.c_rows[first_row + r], *start = p.accumulate ? nullptr : p.bias;
    UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = start ? fetch(start, v) : Floats{};
      prefetch(c, v * kFloats);  // It arrives while the sums are made.
    }
  }
  const float* b = p.b;
  for (const int64_t *step = p.a_steps, *end = step + p.depth; step != end;
       ++step, b += Vectors * kFloats) {
    Floats right[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kFloats);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats left = splat(a[r][*step]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += left * right[v];
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    float* c = p.c + p.c_rows[first_row + r];
    if (p.accumulate) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += fetch(c, v);
    }
    UNROLL for (int v = 0; v + 1 < Vectors; ++v) store(c + v * kFloats, sums[r][v]);
    store(c + (Vectors - 1) * kFloats, sums[r][Vectors - 1], last);
  }
}

template <int Vectors>
void multiply_rows(const Panel& given) {
  constexpr int kRows = Vectors * kFloats == kPanel ? 6 : 8;
  const Panel p = given;  // A local copy cannot alias c.
  int64_t row = 0;
  // Eight rows left are better as two fours than as a six and a two.
  for (; p.rows - row >= kRows && (kRows == 8 || p.rows - row != 8); row += kRows)
    multiply_tile<kRows, Vectors>(p, row);
  for (; p.rows - row >= 4; row += 4) multiply_tile<4, Vectors>(p, row);
  for (; p.rows - row >= 2; row += 2) multiply_tile<2, Vectors>(p, row);
  if (row < p.rows) multiply_tile<1, Vectors>(p, row);
}

template <int Rows>
INLINE void multiply_tile_by_column(const Panel& p, int64_t first_row, Floats start) {
  const float* a[Rows];
  Floats sums[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) {
    a[r] = p.a + p.a_rows[first_row + r];
    sums[r] = p.accumulate ? Floats{} : start;
  }
  for (int64_t k = 0; k < p.depth; ++k) {
    const Floats right = load(p.b + k * kFloats);
    UNROLL for (int r = 0; r < Rows; ++r) sums[r] += load(a[r] + p.a_steps[k]) * right;
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    float* c = p.c + p.c_rows[first_row + r];
    store(c, p.accumulate ? load(c) + sums[r] : sums[r]);
  }
}

// Calls put(j, vector) with column j of a square whose rows get(i) gives. Missing rows are zero.
template <class Get, class Put>
INLINE void turn(int rows, int columns, const Get& get, const Put& put) {
  Floats square[kFloats];
  UNROLL for (int i = 0; i < kFloats; ++i) square[i] = i < rows ? get(i) : Floats{};
  transpose(square);
  UNROLL for (int j = 0; j < kFloats; ++j) {
    if (j < columns) put(j, square[j]);
  }
}

}  // namespace

void multiply(const Panel& panel) {
  const int64_t vectors = ceil_div(panel.width, kFloats);
  if constexpr (kPanel == 4 * kFloats) {
    if (vectors == 4) return multiply_rows<kPanel / kFloats>(panel);
    if (vectors == 3) return multiply_rows<kPanel / kFloats - 1>(panel);
  }
  vectors == 2 ? multiply_rows<2>(panel) : multiply_rows<1>(panel);
}

void multiply_by_column(const Panel& panel) {
  const Panel p = panel;
  const Floats start = p.bias ? load(p.bias, first<float>(p.width)) : Floats{};
  int64_t row = 0;
  for (; p.rows - row >= 9; row += 9) multiply_tile_by_column<9>(p, row, start);  // A 3 x 3 filter.
  for (; p.rows - row >= 3; row += 3) multiply_tile_by_column<3>(p, row, start);
  for (; row < p.rows; ++row) multiply_tile_by_column<1>(p, row, start);
}

void pack(Matrix from, int64_t rows, int64_t columns, float* to, Offsets to_rows, bool padded) {
  if (from.column_stride == 1 || columns == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      const float* source = from.data + i * from.row_stride;
      float* target = to + to_rows[i];
      for_vectors<float>(columns, [&](int64_t j, auto part) INLINED {
        padded ? store(target + j, load(source + j, part))
               : store(target + j, load(source + j, part), part);
      });
    }
  } else if (from.row_stride == 1 || rows == 1) {
    // So many short streams defeat the processor's own prefetching.
    const int64_t ahead = kFloats * from.column_stride;
    for (int64_t j = 0; j < columns; j += kFloats) {
      const Part across = first<float>(columns - j), kept = padded ? Part{kFloats} : across;
      for (int64_t i = 0; i < rows; i += kFloats) {
        const Part down = first<float>(rows - i);
        const float* source = from.from(i, j).data;
        turn(
            across.count, down.count,
            [&](int n) INLINED {
              prefetch(source + n * from.column_stride, ahead);
              return load(source + n * from.column_stride, down);
            },
            [&](int n, Floats row) INLINED { store(to + to_rows[i + n] + j, row, kept); });
      }
    }
  } else {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < (padded ? pitch_of(columns) : columns); ++j) {
        to[to_rows[i] + j] = j < columns ? *from.from(i, j).data : 0;
      }
    }
  }
}

void unpack(const float* from, int64_t pitch, int64_t rows, int64_t columns, float* to,
            int64_t row_stride, int64_t column_stride, bool accumulate) {
  const auto put = [&](float* target, Floats value, auto part) INLINED {
    store(target, accumulate ? load(target, part) + value : value, part);
  };
  if (column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      for_vectors<float>(columns, [&](int64_t j, auto part) INLINED {
        put(to + i * row_stride + j, load(from + i * pitch + j, part), part);
      });
    }
    return;
  }
  for (int64_t j = 0; j < columns; j += kFloats) {
    const Part across = first<float>(columns - j);
    for (int64_t i = 0; i < rows; i += kFloats) {
      const Part down = first<float>(rows - i);
      turn(
          down.count, across.count,
          [&](int n) INLINED { return load(from + (i + n) * pitch + j, across); },
          [&](int n, Floats column) INLINED {
            prefetch(to + (j + n) * column_stride + i, 4 * kFloats);
            put(to + (j + n) * column_stride + i, column, down);
          });
    }
  }
}

void Packed::fill(Matrix from) const {
  // Contiguous rows are read from end to end, a few at a time, which the processor can foresee.
  const int64_t whole = from.column_stride == 1 ? columns / kPanel * kPanel : 0;
  for (int64_t top = 0; top < depth; top += 4) {
    for (int64_t j = 0; j < whole; j += kPanel) {
      for (int64_t k = top; k < smaller(top + 4, depth); ++k) {
        const float* source = from.from(k, j).data;
        float* target = data + j * depth + k * kPanel;
        UNROLL for (int v = 0; v < kPanel; v += kFloats) store(target + v, load(source + v));
      }
    }
  }
  for (int64_t j = whole; j < columns; j += kPanel) {
    const int64_t width = smaller(kPanel, columns - j);
    pack(from.from(0, j), depth, width, data + j * depth, pitch_of(width));
  }
}

void multiply(Matrix a, int64_t rows, int64_t depth, const Packed& b, int64_t columns, float* c,
              int64_t c_stride, bool accumulate, const float* bias) {
  const int64_t block = even_block(depth, kDepth);
  int64_t steps[kDepth];
  for (int64_t k = 0; k < block; ++k) steps[k] = k * a.column_stride;
  for (int64_t k = 0; k < depth; k += block) {
    for (int64_t j = 0; j < columns; j += kPanel) {
      const int64_t width = smaller(kPanel, b.columns - j);
      multiply({rows, smaller(block, depth - k), width, a.from(0, k).data, a.row_stride, steps,
                b.data + j * b.depth + k * pitch_of(width), c + j, c_stride, accumulate || k > 0,
                bias ? bias + j : nullptr});
    }
  }
}

}  // namespace batchrules::simd::BATCHRULES_ISA
