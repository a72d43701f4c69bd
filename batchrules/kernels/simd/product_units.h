// The two ways in which product.cpp multiplies its blocks.
#pragma once

#include "batchrules/kernels/simd/pieces.h"
#include "batchrules/kernels/simd/product.h"
#include "batchrules/kernels/simd/stream.h"

namespace batchrules::simd::BATCHRULES_ISA {

// How a product is cut. Each task is a lane's height x width of c, made `depth` steps at a time.
struct Blocks {
  int64_t height, depth, width;
};

// One thread's products of a block of b with strips of a, in the vector registers.
class OnVectors {
 public:
  OnVectors(const Product& p, Blocks blocks, bool may_stream)
      : shallow_(blocks.depth < 32),
        streamed_(shallow_ && may_stream && blocks.width >= 4 * kLine &&
                  outgrows_cache(p.lanes * p.rows * p.columns) && !is_read_soon(p)),
        turned_(!shallow_ && p.a.column_stride > 1),
        pitch_(pitch_of(blocks.depth)),
        packed_(blocks.depth * pitch_of(blocks.width)),
        staged_(streamed_ ? strip() * blocks.width : 0),
        upright_(turned_ ? strip() * pitch_ : 0) {}

  int64_t strip() const { return streamed_ ? 6 : shallow_ ? kRowUnit : 2 * kRowUnit; }

  void fill(Matrix b, int64_t depth, int64_t columns, const float* scales) {
    b_ = {packed_, depth, columns};
    b_.fill(b);
    for (int64_t j = 0; scales && j < columns; j += kPanel) {
      const int64_t pitch = pitch_of(smaller(kPanel, columns - j));
      float* at = packed_ + j * depth;
      for (int64_t k = 0; k < depth; ++k) {
        for (float* end = at + pitch; at != end; at += kFloats) store(at, load(at) * scales[k]);
      }
    }
  }

  void multiply_strip(Matrix a, int64_t rows, float* c, int64_t c_stride, bool accumulate,
                      const float* bias) {
    if (turned_) pack(a, rows, b_.depth, upright_, pitch_);
    multiply(turned_ ? Matrix{upright_, pitch_, 1} : a, rows, b_.depth, b_, b_.columns,
             streamed_ ? staged_ : c, streamed_ ? b_.columns : c_stride, accumulate, bias);
    for (int64_t r = 0; streamed_ && r < rows; ++r)
      stream_.write(staged_ + r * b_.columns, b_.columns, c + r * c_stride);
  }

 private:
  // One lane is a layer's output, such as an adapter's, which any cache serves better than memory.
  static bool is_read_soon(const Product& p) {
    return p.lanes == 1 && p.rows * p.columns < 3 << 20;
  }

  // A shallow product is bound by its writes, which short strips keep in order. Only whole
  // cache lines are streamed, and a short row has few.
  const bool shallow_, streamed_;
  // Each step along a transposed a is another cache line, so its strips are copied upright.
  const bool turned_;
  const int64_t pitch_;
  const Scratch<float> packed_, staged_, upright_;
  const Stream stream_{};
  Packed b_{};
};

#if BATCHRULES_PIECES
// The same on the matrix unit. The rows that it leaves out go to the vector registers.
class OnMatrixUnit {
 public:
  OnMatrixUnit(const Product& p, Blocks blocks, bool)
      : pieces_(blocks.depth, blocks.width), others_(p, blocks, false) {}

  int64_t strip() const { return Pieces::kSide; }

  void fill(Matrix b, int64_t depth, int64_t columns, const float* scales) {
    pieces_.fill(b, depth, columns, scales);
    unpacked_ = {b, depth, columns, scales};
  }

  void multiply_strip(Matrix a, int64_t rows, float* c, int64_t c_stride, bool accumulate,
                      const float* bias) {
    const uint64_t left_out = pieces_.multiply(a, rows, c, c_stride, accumulate, bias);
    if (const auto [b, depth, columns, scales] = unpacked_; left_out && depth) {
      others_.fill(b, depth, columns, scales);
      unpacked_ = {};
    }
    for (int64_t row = 0; left_out >> row;) {
      row += __builtin_ctzll(left_out >> row);
      const int64_t run = __builtin_ctzll(~(left_out >> row));
      others_.multiply_strip(a.from(row, 0), run, c + row * c_stride, c_stride, accumulate, bias);
      row += run;
    }
  }

 private:
  Pieces pieces_;
  OnVectors others_;
  struct {
    Matrix b;
    int64_t depth, columns;
    const float* scales;
  } unpacked_{};
};
#endif

}  // namespace batchrules::simd::BATCHRULES_ISA
