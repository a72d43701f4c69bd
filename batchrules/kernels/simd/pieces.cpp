#include "batchrules/kernels/simd/pieces.h"

#if BATCHRULES_PIECES

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

using Bits = Vec<uint32_t>;

// A tile is 16 vectors. Each of its words holds a piece of step k and that of step k + 16. A tile
// of a has a vector for each row, and one of b has a vector for each k.
constexpr int64_t kTile = kFloats * kFloats, kPieces = 3 * kTile, kSide = Pieces::kSide;

// The powers of two between which the largest number of each row of a, and of each column of b,
// must lie. What the unit then drops is below 2^-30 of the product of the two. Gradients are in a.
constexpr int kLeastOfA = -64, kLeastOfB = -32, kMost = 32;

INLINE Bits size_of(Floats value) { return reinterpret_cast<Bits>(value) & 0x7fffffff; }
INLINE Bits greater(Bits a, Bits b) { return a < b ? b : a; }

// A bit for each size that is not zero and not in range. NaN is the largest of all.
INLINE uint32_t extremes(Bits sizes, int least) {
  const uint32_t low = (127 + least) << 23, high = (127 + kMost) << 23;
  return _mm512_movepi32_mask(reinterpret_cast<__m512i>((sizes != 0) & (sizes - low > high - low)));
}

INLINE void split(Floats early, Floats late, float* to) {
  UNROLL for (int piece = 0; piece < 3; ++piece) {
    const uint32_t half = piece < 2 ? 0x8000 : 0;  // To the nearest. The last piece is exact.
    const Bits x = (reinterpret_cast<Bits>(early) + half) & 0xffff0000,
               y = (reinterpret_cast<Bits>(late) + half) & 0xffff0000;
    store(to + piece * kTile, reinterpret_cast<Floats>(x >> 16 | y));
    early -= reinterpret_cast<Floats>(x), late -= reinterpret_cast<Floats>(y);
  }
}

// The square at (top, left), with zeros beyond the matrix. One of the strides is 1.
INLINE void read(Matrix from, int64_t rows, int64_t columns, int64_t top, int64_t left,
                 int64_t ahead, Floats (&square)[kFloats]) {
  const bool turned = from.column_stride != 1;
  const int64_t stride = turned ? from.column_stride : from.row_stride,
                lines = turned ? columns - left : rows - top;
  const Part part = first<float>(larger(turned ? rows - top : columns - left, 0));
  const float* line = from.from(top, left).data;
  UNROLL for (int i = 0; i < kFloats; ++i, line += stride) {
    prefetch(line, ahead);
    square[i] = i < lines ? load(line, part) : Floats{};
  }
  if (turned) transpose(square);
}

template <int Tile>
INLINE void load_tile(const float* from) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(64L), "i"(Tile) : "memory");
}
// b comes from the level 2 cache, so the same tile of the next step is sent for.
template <int Tile>
INLINE void load_tile_of_b(const float* from) {
  load_tile<Tile>(from);
  UNROLL for (int i = 0; i < kFloats; ++i) __builtin_prefetch(from + 2 * kPieces + i * kFloats);
}
template <int Tile>
INLINE void store_tile(float* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(64L), "i"(Tile) : "memory");
}
template <int Sum>
INLINE void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sum), "i"(4 + Sum / 2),
               "i"(6 + Sum % 2));
}

// One pair of pieces, for up to 2 x 2 tiles of sums. A piece of -1 is the one that is loaded.
template <bool Tall, bool Wide, int A, int B>
INLINE void add_pieces(const float* a, const float* b) {
  if (A >= 0) load_tile<4>(a + A * kTile);
  if (B >= 0) load_tile_of_b<6>(b + B * kTile);
  add_product<0>();
  if (Wide && B >= 0) load_tile_of_b<7>(b + kPieces + B * kTile);
  if (Wide && B < 0) add_product<1>();
  if (Tall && A >= 0) load_tile<5>(a + kPieces + A * kTile);
  if (Tall) add_product<2>();
  if (Wide && B >= 0) add_product<1>();
  if (Tall && Wide) add_product<3>();
}

template <bool Tall, bool Wide>
void multiply_tiles(const float* a, const float* b, int64_t steps, float* sums) {
  asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
  for (int64_t k = 0; k < steps; ++k, a += 2 * kPieces, b += 2 * kPieces) {
    add_pieces<Tall, Wide, 0, 2>(a, b);
    add_pieces<Tall, Wide, -1, 1>(a, b);
    add_pieces<Tall, Wide, 1, -1>(a, b);
    add_pieces<Tall, Wide, -1, 0>(a, b);
    add_pieces<Tall, Wide, 2, -1>(a, b);
    add_pieces<Tall, Wide, 0, -1>(a, b);
  }
  store_tile<0>(sums);
  if (Tall) store_tile<2>(sums + kTile);
  if (Wide) store_tile<1>(sums + 2 * kTile);
  if (Tall && Wide) store_tile<3>(sums + 3 * kTile);
}

constexpr int64_t floats_for(int64_t depth, int64_t lines) {
  return ceil_div(depth, kSide) * ceil_div(lines, kSide) * 2 * kPieces;
}

}  // namespace

bool Pieces::pay(int64_t rows, int64_t depth, int64_t columns) {
  // In cycles: the multiply-adds, each element of a and b that is read, and each of c.
  const double m = round_up(rows, kFloats), k = round_up(depth, kSide),
               n = round_up(columns, kFloats);
  const double on_unit = m * k * n / 60 + 0.85 * k * (m + n) + 0.5 * m * n + 3000,
               on_vectors = rows * depth * n / 27 + 0.25 * depth * n + 0.1 * rows * n;
  // A narrow gain is lost where a core's other thread is busy.
  return on_unit < 0.75 * on_vectors && has_matrix_unit();
}

Pieces::Pieces(int64_t depth, int64_t columns)
    : a_(floats_for(depth, kSide)), b_(floats_for(depth, columns)) {
  alignas(64) char configuration[64] = {1};
  for (int tile = 0; tile < 8; ++tile) {
    configuration[16 + 2 * tile] = kBytes, configuration[48 + tile] = kFloats;
  }
  asm volatile("sttilecfg %0" : "=m"(earlier_));
  asm volatile("ldtilecfg %0" ::"m"(configuration));
}

Pieces::~Pieces() { asm volatile("ldtilecfg %0" ::"m"(earlier_)); }

void Pieces::fill(Matrix b, int64_t depth, int64_t columns, const float* scales) {
  depth_ = depth, columns_ = columns, moderate_ = true;
  const int64_t steps = ceil_div(depth, kSide), across = ceil_div(columns, kFloats);
  const Scratch<Bits> sizes(across);
  clear<Bits>(sizes, across);
  // In the order of memory, with the next band on its way.
  const bool turned = b.column_stride != 1;
  const int64_t ahead = turned ? kFloats * b.column_stride : kSide * b.row_stride;
  for (int64_t task = 0; task < steps * across; ++task) {
    const int64_t step = turned ? task % steps : task / across,
                  j = turned ? task / steps : task % across, top = step * kSide;
    Floats early[kFloats], late[kFloats];
    read(b, depth, columns, top, j * kFloats, ahead, early);
    read(b, depth, columns, top + kFloats, j * kFloats, ahead, late);
    float* to = b_ + ((j / 2 * steps + step) * 2 + j % 2) * kPieces;
    Bits size = sizes[j];
    UNROLL for (int k = 0; k < kFloats; ++k) {
      if (scales && top + k < depth) early[k] *= scales[top + k];
      if (scales && top + kFloats + k < depth) late[k] *= scales[top + kFloats + k];
      size = greater(size, greater(size_of(early[k]), size_of(late[k])));
      split(early[k], late[k], to + k * kFloats);
    }
    sizes[j] = size;
  }
  for (int64_t j = 0; j < across; ++j) moderate_ &= !extremes(sizes[j], kLeastOfB);
}

uint32_t Pieces::multiply(Matrix a, int64_t rows, float* c, int64_t c_stride, bool accumulate,
                          const float* bias) const {
  if (!moderate_) return ~0U >> (kSide - rows);
  const int64_t steps = ceil_div(depth_, kSide);
  uint32_t left_out = 0;
  for (int64_t top = 0; top < rows; top += kFloats) {
    Floats sizes[kFloats]{};
    for (int64_t step = 0; step < steps; ++step) {
      Floats early[kFloats], late[kFloats];
      read(a, rows, depth_, top, step * kSide, kSide * a.row_stride, early);
      read(a, rows, depth_, top, step * kSide + kFloats, kSide * a.row_stride, late);
      float* to = a_ + (2 * step + top / kFloats) * kPieces;
      UNROLL for (int i = 0; i < kFloats; ++i) {
        const Bits size = greater(size_of(early[i]), size_of(late[i]));
        sizes[i] = reinterpret_cast<Floats>(greater(size_of(sizes[i]), size));
        split(early[i], late[i], to + i * kFloats);
      }
    }
    transpose(sizes);
    Bits size{};
    UNROLL for (int i = 0; i < kFloats; ++i) size = greater(size, size_of(sizes[i]));
    left_out |= extremes(size, kLeastOfA) << top;
  }

  alignas(64) float sums[4 * kTile];
  for (int64_t left = 0; left < columns_; left += kSide) {
    const int64_t width = smaller(kSide, columns_ - left);
    for (int64_t i = 0; i < rows; ++i) {
      prefetch(c + i * c_stride, left), prefetch(c + i * c_stride, left + kFloats);
    }
    const bool tall = rows > kFloats, wide = width > kFloats;
    (tall ? (wide ? multiply_tiles<true, true> : multiply_tiles<true, false>)
          : (wide ? multiply_tiles<false, true> : multiply_tiles<false, false>))(
        a_, b_ + left / kSide * steps * 2 * kPieces, steps, sums);
    for (int64_t j = 0; j < width; j += kFloats) {
      const Part part = first<float>(width - j);
      const Floats start = bias ? load(bias + left + j, part) : Floats{};
      for (int64_t i = 0; i < rows; ++i) {
        if (left_out >> i & 1) continue;
        float* to = c + i * c_stride + left + j;
        const Floats sum = load(sums + j * kSide + i * kFloats);
        store(to, sum + (accumulate ? load(to, part) : start), part);
      }
    }
  }
  return left_out;
}

}  // namespace batchrules::simd::BATCHRULES_ISA

#endif
