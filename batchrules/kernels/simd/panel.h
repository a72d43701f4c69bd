// The register-tiled product that linear layers, convolutions, attention and recurrences share, and
// the packing of its right operand.
#pragma once

#include "batchrules/kernels/simd/vector.h"

namespace batchrules::simd::BATCHRULES_ISA {

// The columns of one panel: as many vectors as leave registers for six rows of sums.
constexpr int kPanel = (kBytes == 64 ? 4 : 2) * kFloats;
// A block of this many steps of a panel stays in the level 2 cache beside its rows.
constexpr int64_t kDepth = 384;
// A number of rows that is a whole number of tiles at every width.
constexpr int64_t kRowUnit = 24;

constexpr int64_t pitch_of(int64_t width) { return round_up(width, kFloats); }

// Offsets that come from a table, or else are evenly spaced.
struct Offsets {
  Offsets(int64_t stride) : stride(stride) {}
  Offsets(const int64_t* table) : table(table) {}
  int64_t operator[](int64_t index) const { return table ? table[index] : index * stride; }

  const int64_t* table = nullptr;
  int64_t stride = 0;
};

// c[c_rows[i] + j] = start + the sum over k of a[a_rows[i] + a_steps[k]] * b[k * pitch_of(width) +
// j]. The tables are what lets a convolution read its input in place.
struct Panel {
  int64_t rows, depth, width;  // width <= kPanel.
  const float* a;
  Offsets a_rows;
  const int64_t* a_steps;
  const float* b;
  float* c;
  Offsets c_rows;
  bool accumulate = false;      // Add to c,
  const float* bias = nullptr;  // or else start from this row, or else from zero.
};
void multiply(const Panel& panel);
// The same for one vector of columns, where column j reads a[... + j]. Rows of a and c are whole
// vectors.
void multiply_by_column(const Panel& panel);

struct Matrix {
  const float* data;
  int64_t row_stride, column_stride;

  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

INLINE Matrix in_lane(const Matrices& all, int64_t lane) {
  return {all.lanes[lane], all.row_stride, all.column_stride};
}

// to[to_rows[i] + j] = from(i, j). Rows are filled up with zeros to whole vectors if `padded`.
void pack(Matrix from, int64_t rows, int64_t columns, float* to, Offsets to_rows,
          bool padded = true);
// to(i, j) = from[i * pitch + j], or += if `accumulate`. One of the strides is 1.
void unpack(const float* from, int64_t pitch, int64_t rows, int64_t columns, float* to,
            int64_t row_stride, int64_t column_stride, bool accumulate = false);

// A right operand of any size, packed as consecutive panels. It needs depth * pitch_of(columns)
// floats.
struct Packed {
  float* data;
  int64_t depth, columns;

  void fill(Matrix from) const;
};

// c (+)= a * b + bias, over b's first `depth` rows and the panels that hold its first `columns`.
void multiply(Matrix a, int64_t rows, int64_t depth, const Packed& b, int64_t columns, float* c,
              int64_t c_stride, bool accumulate = false, const float* bias = nullptr);

}  // namespace batchrules::simd::BATCHRULES_ISA
