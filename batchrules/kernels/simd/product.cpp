#include "batchrules/kernels/simd/product.h"

#include "batchrules/kernels/simd/panel.h"
#include "batchrules/kernels/simd/stream.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

constexpr int64_t kPackedFloats = 96 * 1024;  // The packed block of b fits the level 2 cache.

// A float sum takes this many blocks of steps. Longer ones are continued in double.
constexpr int64_t kBlocksInFloat = 16;

// Moves the sums of c to `totals`, or at the end their totals back to c.
void carry(float* c, int64_t c_stride, int64_t rows, int64_t columns, double* totals, bool last) {
  for (int64_t r = 0; r < rows; ++r, c += c_stride, totals += columns) {
    for (int64_t j = 0; j < columns; ++j) {
      totals[j] += c[j];
      c[j] = last ? totals[j] : 0;
    }
  }
}

Matrix in_lane(const Matrices& all, int64_t lane) {
  return {all.lanes[lane], all.row_stride, all.column_stride};
}

// With one row a sample the product only writes, which goes fastest in the order of memory.
void outer_products(const Product& p) {
  const bool streamed = outgrows_cache(p.lanes * p.rows * p.columns);
  const int64_t few = ceil_div(1024, p.columns);
  parallel_for(p.lanes * p.rows, p.columns, [&](int64_t begin, int64_t end) {
    const Stream stream{};
    const Scratch<float> staged(few * p.columns);
    for (int64_t top = begin, lane = begin / p.rows, row = begin % p.rows; top < end; top += few) {
      const int64_t rows = smaller(few, end - top);
      float* c = streamed ? staged : p.c + top * p.columns;
      for (int64_t r = 0; r < rows; ++r, c += p.columns) {
        const float left = p.a.lanes[lane][row * p.a.row_stride], *right = p.b.lanes[lane];
        for_vectors<float>(p.columns, [&](int64_t j, auto part) INLINED {
          store(c + j, left * load(right + j, part), part);
        });
        if (++row == p.rows) row = 0, ++lane;
      }
      if (streamed) stream.write(staged, rows * p.columns, p.c + top * p.columns);
    }
  });
}

}  // namespace

template <>
void solve(const Product& p) {
  if (p.depth == 1 && p.b.column_stride == 1 && !p.bias.data) return outer_products(p);

  const int64_t depth = even_block(p.depth, kDepth);
  int64_t width = even_block(p.columns, kPackedFloats / depth / kPanel * kPanel, kPanel),
          height = p.rows;
  // Few lanes are cut further: by columns if there are few rows, since each cut by rows packs b
  // again.
  if (const int64_t threads = thread_count(); p.lanes < 4 * threads && p.lanes % threads != 0) {
    if (p.rows < p.columns && p.columns >= threads * kPanel) {
      width = round_up(ceil_div(p.columns, round_up(ceil_div(p.columns, width), threads)), kPanel);
    } else {
      height = round_up(ceil_div(p.rows, threads), 2);
    }
  }
  const int64_t across = ceil_div(p.columns, width), down = ceil_div(p.rows, height);
  // A shallow product is bound by its writes, which short strips keep in order.
  const bool shallow = depth < 32,
             streamed = shallow && outgrows_cache(p.lanes * p.rows * p.columns);
  const int64_t strip = streamed ? 6 : shallow ? kRowUnit : 2 * kRowUnit;
  // Each step along a transposed a is another cache line, so its strips are copied upright.
  const bool turned = !shallow && p.a.column_stride > 1;
  const int64_t pitch = pitch_of(depth);
  const bool packed_once = p.b.lanes.stride == 0 && across == 1 && depth >= p.depth;
  const int64_t run = kBlocksInFloat * depth;
  const bool carried = p.depth > 2 * run;

  const auto work = [&](int64_t begin, int64_t end) {
    const Stream stream{};
    const Scratch<float> packed(depth * width), staged(streamed ? strip * width : 0),
        upright(turned ? strip * pitch : 0);
    const Scratch<double> totals(carried ? height * width : 0);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t lane = task / (down * across), top = task / across % down * height,
                    left = task % across * width;
      const int64_t bottom = smaller(top + height, p.rows),
                    columns = smaller(width, p.columns - left);
      const float* bias = p.bias.data ? p.bias[lane] + left : nullptr;
      if (carried) clear<double>(totals, height * width);
      for (int64_t k = 0; k < p.depth; k += depth) {
        const bool last = k + depth >= p.depth;
        const Packed b{packed, smaller(depth, p.depth - k), columns};
        if (task == begin || !packed_once) b.fill(in_lane(p.b, lane).from(k, left));
        for (int64_t row = top; row < bottom; row += strip) {
          const int64_t rows = smaller(strip, bottom - row);
          const Matrix a = in_lane(p.a, lane).from(row, k);
          if (turned) pack(a, rows, b.depth, upright, pitch);
          float* c = p.c + (lane * p.rows + row) * p.columns + left;
          multiply(turned ? Matrix{upright, pitch, 1} : a, rows, b.depth, b, columns,
                   streamed ? staged : c, streamed ? columns : p.columns, k > 0, bias);
          if (carried && (last || (k + depth) % run == 0))
            carry(c, p.columns, rows, columns, totals + (row - top) * columns, last);
          for (int64_t r = 0; streamed && r < rows; ++r)
            stream.write(staged + r * columns, columns, c + r * p.columns);
        }
      }
    }
  };
  parallel_for(p.lanes * down * across, height * width * ceil_div(p.depth, 16), work);
}

}  // namespace batchrules::simd::BATCHRULES_ISA
