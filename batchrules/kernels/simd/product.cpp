#include "batchrules/kernels/simd/product.h"

#include "batchrules/kernels/simd/product_units.h"
#include "batchrules/kernels/simd/zeros.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// The packed block of b fits the level 2 cache, which is larger beside a matrix unit.
[[maybe_unused]] constexpr int64_t kPackedFloats = 96 * 1024, kPackedPieces = 144 * 1024;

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

// c[r] = left[r * stride] * right, for rows of exactly so many vectors, which stay in registers.
template <int Vectors>
void scale_short_row(const float* left, int64_t stride, int64_t rows, const float* right,
                     float* c) {
  Floats row[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) row[v] = load(right + v * kFloats);
  for (int64_t r = 0; r < rows; ++r, c += Vectors * kFloats) {
    const float scale = left[r * stride];
    UNROLL for (int v = 0; v < Vectors; ++v) store(c + v * kFloats, scale * row[v]);
  }
}

// The same for any number of columns.
void scale_row(const float* left, int64_t stride, int64_t rows, const float* right, int64_t columns,
               float* c) {
  if (columns == kFloats) return scale_short_row<1>(left, stride, rows, right, c);
  if (columns == 2 * kFloats) return scale_short_row<2>(left, stride, rows, right, c);
  if (columns == 4 * kFloats) return scale_short_row<4>(left, stride, rows, right, c);
  if (columns == 8 * kFloats) return scale_short_row<8>(left, stride, rows, right, c);
  if (columns < kFloats) {
    const Part part{static_cast<int>(columns)};
    const Floats row = load(right, part);
    for (int64_t r = 0; r < rows; ++r) store(c + r * columns, left[r * stride] * row, part);
    return;
  }
  // The last vector overlaps the one before it, since a partial store is slow with AVX2.
  const int64_t last = columns - kFloats;
  for (int64_t r = 0; r < rows; ++r, c += columns) {
    const float scale = left[r * stride];
    for (int64_t j = 0; j < last; j += kFloats) store(c + j, scale * load(right + j));
    store(c + last, scale * load(right + last));
  }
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
      float* const c = streamed ? staged : p.c + top * p.columns;
      for (int64_t done = 0; done < rows;) {
        const int64_t run = smaller(rows - done, p.rows - row);  // These rows are of one lane.
        scale_row(p.a.lanes[lane] + row * p.a.row_stride, p.a.row_stride, run, p.b.lanes[lane],
                  p.columns, c + done * p.columns);
        done += run, row += run;
        if (row == p.rows) row = 0, ++lane;
      }
      if (streamed) stream.write(staged, rows * p.columns, p.c + top * p.columns);
    }
  });
}

// For many products whose tiles would cost more to set up than to run. b is read where it lies.
// Only the last vector of a row can be partial. Its kind is a template argument, since AVX2 would
// otherwise test it at every load and store.
template <int Rows, int Vectors, class Last>
void small_products(const Product& p, Last last) {
  constexpr int kLast = Vectors - 1;
  parallel_for(p.lanes, p.rows * p.depth * Vectors, [&](int64_t begin, int64_t end) {
    const int64_t rows = p.rows, depth = p.depth, columns = p.columns;
    const Last part = last;
    const auto read = [&](const float* row, int v) INLINED {
      return v == kLast ? load(row + v * kFloats, part) : load(row + v * kFloats);
    };
    const Scratch<float> upright(depth * pitch_of(columns));
    for (int64_t lane = begin; lane < end; ++lane) {
      Matrix a = in_lane(p.a, lane), b = in_lane(p.b, lane);
      if (b.column_stride != 1) {
        pack(b, depth, columns, upright, pitch_of(columns));
        b = {upright, pitch_of(columns), 1};
      }
      float* c = p.c + lane * rows * columns;
      for (int64_t top = 0; top < rows; top += Rows) {
        Floats sums[Rows][Vectors]{};
        const float* lefts[Rows];  // The last row is repeated to fill them.
        UNROLL for (int r = 0; r < Rows; ++r) lefts[r] = a.from(smaller(top + r, rows - 1), 0).data;
        const float* row = b.data;
        for (int64_t k = 0, at = 0; k < depth; ++k, at += a.column_stride, row += b.row_stride) {
          UNROLL for (int v = 0; v < Vectors; ++v) {
            const Floats right = read(row, v);
            UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] += lefts[r][at] * right;
          }
        }
        if (p.bias.data) {
          UNROLL for (int v = 0; v < Vectors; ++v) {
            const Floats bias = read(p.bias[lane], v);
            UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] += bias;
          }
        }
        UNROLL for (int r = 0; r < Rows; ++r) {
          if (top + r >= rows) break;
          UNROLL for (int v = 0; v < kLast; ++v) store(c + v * kFloats, sums[r][v]);
          store(c + kLast * kFloats, sums[r][kLast], part);
          c += columns;
        }
      }
    }
  });
}

// Eight sums at a time hide the latency of a multiply-add.
template <class Last>
void small_products(const Product& p, Last last) {
  if (p.columns > kFloats) return small_products<4, 2>(p, last);
  p.rows % 8 == 0 || p.rows % 8 > 4 ? small_products<8, 1>(p, last) : small_products<4, 1>(p, last);
}

Blocks blocks_of(const Product& p, int64_t packed_floats, int64_t unit) {
  const int64_t depth = even_block(p.depth, kDepth, unit), panel = larger(kPanel, unit);
  int64_t width = even_block(p.columns, packed_floats / depth / panel * panel, panel),
          height = p.rows;
  // Few lanes are cut further: by columns if there are few rows, since each cut by rows packs b
  // again.
  if (const int64_t threads = thread_count(); p.lanes < 4 * threads && p.lanes % threads != 0) {
    if (p.rows < p.columns && p.columns >= threads * kPanel) {
      width = round_up(ceil_div(p.columns, round_up(ceil_div(p.columns, width), threads)),
                       unit > 1 ? unit : kPanel);
    } else {
      height = round_up(ceil_div(p.rows, threads), larger(2, unit / 2));
    }
  }
  return {height, depth, width};
}

// The rows, or else the steps, that a product is limited to. They are copied together as they come.
struct Chosen {
  const int64_t *rows = nullptr, *steps = nullptr;
};

// to(i, j) = from[lines[i] * stride + j]
Matrix gather(const float* from, int64_t stride, const int64_t* lines, int64_t count,
              int64_t length, float* to) {
  for (int64_t i = 0; i < count; ++i) {
    const float* coming = from + lines[smaller(i + 8, count - 1)] * stride;
    for (int64_t j = 0; j < smaller(length, 4 * kLine); j += kLine) prefetch(coming, j);
    copy(from + lines[i] * stride, length, to + i * pitch_of(length));
  }
  return {to, pitch_of(length), 1};
}

template <class Unit>
void multiply_blocks(const Product& p, Blocks blocks, Chosen chosen) {
  const int64_t height = blocks.height, depth = blocks.depth, width = blocks.width;
  const int64_t across = ceil_div(p.columns, width), down = ceil_div(p.rows, height);
  const bool packed_once = p.b.lanes.stride == 0 && across == 1 && depth >= p.depth;
  const int64_t run = kBlocksInFloat * depth;
  const bool carried = p.depth > 2 * run;

  const auto work = [&](int64_t begin, int64_t end) {
    Unit unit(p, blocks, !p.accumulate && !chosen.rows);
    const int64_t strip = unit.strip();
    const Scratch<double> totals(carried ? height * width : 0);
    const Scratch<float> of_a(chosen.rows || chosen.steps ? pitch_of(strip) * pitch_of(depth) : 0),
        of_b(chosen.steps ? depth * pitch_of(width) : 0),
        of_c(chosen.rows ? strip * pitch_of(width) : 0);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t lane = task / (down * across), top = task / across % down * height,
                    left = task % across * width;
      const int64_t bottom = smaller(top + height, p.rows),
                    columns = smaller(width, p.columns - left);
      const Matrix a = in_lane(p.a, lane), b = in_lane(p.b, lane).from(0, left);
      const float* bias = p.bias.data ? p.bias[lane] + left : nullptr;
      float* const c = p.c + lane * p.rows * p.columns + left;
      if (carried) clear<double>(totals, height * width);
      for (int64_t k = 0; k < p.depth; k += depth) {
        const int64_t steps = smaller(depth, p.depth - k);
        const bool last = k + depth >= p.depth, adds = p.accumulate || k > 0;
        if (task == begin || !packed_once) {
          unit.fill(chosen.steps
                        ? gather(b.data, b.row_stride, chosen.steps + k, steps, columns, of_b)
                        : b.from(k, 0),
                    steps, columns, p.scales ? p.scales + k : nullptr);
        }
        for (int64_t row = top; row < bottom; row += strip) {
          const int64_t rows = smaller(strip, bottom - row);
          Matrix some = a.from(row, k);
          float* sums = c + row * p.columns;
          int64_t stride = p.columns;
          if (chosen.steps) {
            some = gather(a.data + row, a.column_stride, chosen.steps + k, steps, rows, of_a)
                       .transposed();
          } else if (chosen.rows) {
            some = gather(a.data + k, a.row_stride, chosen.rows + row, rows, steps, of_a);
            if (adds) gather(c, p.columns, chosen.rows + row, rows, columns, of_c);
            sums = of_c, stride = pitch_of(columns);
          }
          unit.multiply_strip(some, rows, sums, stride, adds, bias);
          if (carried && (last || (k + depth) % run == 0))
            carry(sums, stride, rows, columns, totals + (row - top) * columns, last);
          for (int64_t r = 0; chosen.rows && r < rows; ++r)
            copy(sums + r * stride, columns, c + chosen.rows[row + r] * p.columns);
        }
      }
    }
  };
  parallel_for(p.lanes * down * across, height * width * ceil_div(p.depth, 16), work);
}

// `whole` is p with nothing left out. It picks the unit, so that a sample's zeros do not change how
// the others are rounded.
void multiply_chosen([[maybe_unused]] const Product& whole, const Product& p, Chosen chosen) {
#if BATCHRULES_PIECES
  const auto has_lines = [](const Matrices& m) {
    return m.row_stride == 1 || m.column_stride == 1;
  };
  const auto [height, depth, width] = blocks_of(whole, kPackedPieces, Pieces::kSide);
  if (has_lines(p.a) && has_lines(p.b) &&
      Pieces::pay(smaller(height, whole.rows), smaller(depth, whole.depth),
                  smaller(width, whole.columns))) {
    return multiply_blocks<OnMatrixUnit>(p, blocks_of(p, kPackedPieces, Pieces::kSide), chosen);
  }
#endif
  multiply_blocks<OnVectors>(p, blocks_of(p, kPackedFloats, 1), chosen);
}

// Leaving lines out costs copies of the others, which takes this share of them to repay. A
// Xeon copies more slowly, for its products.
bool are_many(int64_t left_out, int64_t lines) { return (is_intel() ? 6 : 12) * left_out > lines; }

// All rows of zeros have one result, which need not be zero. It is made for the first of them.
void multiply_without_zero_rows(const Product& p) {
  const Matrix a = in_lane(p.a, 0);
  const Lines rows(p.rows, p.depth, [&](int64_t i) { return is_zero(a.from(i, 0).data, p.depth); });
  if (!are_many(p.rows - rows.kept, p.rows)) return multiply_chosen(p, p, {});
  Product fewer = p;
  fewer.rows = rows.kept + 1;
  multiply_chosen(p, fewer, {.rows = rows.order});
  const int64_t* zeros = rows.order + rows.kept;
  parallel_for(p.rows - fewer.rows, p.columns, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      copy(p.c + zeros[0] * p.columns, p.columns, p.c + zeros[i + 1] * p.columns);
  });
}

void multiply_without_zero_steps(const Product& p) {
  const Matrix a = in_lane(p.a, 0), b = in_lane(p.b, 0);
  const Lines steps(p.depth, p.rows + p.columns, [&](int64_t k) {
    return is_zero(a.from(0, k).data, p.rows) &&
           is_finite(b.from(k, 0).data, p.columns, p.scales ? p.scales[k] : 1);
  });
  if (!are_many(p.depth - steps.kept, p.depth)) return multiply_chosen(p, p, {});
  Product fewer = p;
  fewer.depth = larger(steps.kept, 1);
  const Scratch<float> scales(fewer.depth);
  for (int64_t k = 0; p.scales && k < fewer.depth; ++k) scales[k] = p.scales[steps.order[k]];
  if (p.scales) fewer.scales = scales;
  multiply_chosen(fewer, fewer, {.steps = steps.order});
}

}  // namespace

template <>
void solve(const Product& p) {
  if (p.depth == 1 && p.b.column_stride == 1 && !p.bias.data && !p.scales && !p.accumulate)
    return outer_products(p);
  if (p.lanes > 1 && is_small_product(p.rows, p.depth, p.columns, kFloats) && !p.scales &&
      !p.accumulate) {
    const int rest = p.columns % kFloats;
    return rest == 0 ? small_products(p, Whole{}) : small_products(p, Part{rest});
  }
  // Each copied number has to save many multiply-adds.
  if (p.lanes == 1 && smaller(p.rows, smaller(p.depth, p.columns)) >= 64) {
    if (p.a.column_stride == 1 && !p.accumulate) return multiply_without_zero_rows(p);
    if (p.a.row_stride == 1 && p.b.column_stride == 1) return multiply_without_zero_steps(p);
  }
  multiply_chosen(p, p, {});
}

}  // namespace batchrules::simd::BATCHRULES_ISA
