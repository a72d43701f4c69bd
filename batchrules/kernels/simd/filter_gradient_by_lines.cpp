#include "batchrules/kernels/simd/convolution_by_lines.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// The lines taken at a time hold about this many positions, so that a tile's stay in cache.
constexpr int64_t kPositions = 1024;

// Output positions begin, ..., end - 1 of one group. They are whole lines.
struct Band {
  int64_t begin, end, width;
  const float* grad;
  int64_t positions;
  const float* input;
  const int64_t *origins, *steps;
  float* result;  // [outputs, depth]
  int64_t depth;
};

// Each element of the tile is a dot product along the lines.
template <int Rows, int Steps>
NOINLINE void add_tile(const Band& b, int64_t first_row, int64_t first_step) {
  const float *grad[Rows], *input[Steps];
  UNROLL for (int r = 0; r < Rows; ++r) {
    grad[r] = b.grad + (first_row + r) * b.positions;
    keep_apart(grad[r]);
  }
  UNROLL for (int k = 0; k < Steps; ++k) {
    input[k] = b.input + b.steps[first_step + k];
    keep_apart(input[k]);
  }
  Floats sums[Rows][Steps] = {};
  const auto add = [&](int64_t line, int64_t i, auto part) INLINED {
    const int64_t origin = b.origins[line] + i;
    // Both are cut short, since zero times an infinity beyond the line would be NaN.
    add_products(
        sums, [&](int r) INLINED { return load(grad[r] + line + i, part); },
        [&](int k) INLINED { return only<float>(load(input[k] + origin), part); });
  };
  const int64_t whole = b.width / kFloats * kFloats;
  for (int64_t line = b.begin; line < b.end; line += b.width) {
    for (int64_t i = 0; i < whole; i += kFloats) add(line, i, Whole{});
  }
  for (int64_t line = b.begin; whole < b.width && line < b.end; line += b.width)
    add(line, whole, first<float>(b.width - whole));
  UNROLL for (int r = 0; r < Rows; ++r) {
    float* result = b.result + (first_row + r) * b.depth + first_step;
    UNROLL for (int k = 0; k < Steps; ++k) result[k] += total<float>(sums[r][k]);
  }
}

template <int Rows>
void add_rows(const Band& b, int64_t first_row) {
  const auto tile = [&]<int Steps>(int64_t first) { add_tile<Rows, Steps>(b, first_row, first); };
  if constexpr (Rows == 1) {
    for_tiles<9, 7, 3, 1>(b.depth, tile);
  } else {
    for_tiles<3, 1>(b.depth, tile);
  }
}

}  // namespace

template <>
void solve(const OnPlanes<FilterGradient>& p) {
  const Phase& phase = p.plan.phases[0];
  const int64_t inputs = p.input.channels / p.groups, outputs = p.output.channels / p.groups;
  const int64_t depth = inputs * p.plan.taps, positions = p.output.positions;
  const int64_t band =
      even_block(positions / phase.width, ceil_div(kPositions, phase.width)) * phase.width;
  const int64_t cost = p.batch * (inputs * p.input.positions + outputs * positions);
  parallel_for(p.lanes * p.groups, cost, [&](int64_t begin, int64_t end) {
    const PaddedPlanes padded(p.plan, p.input, inputs);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t lane = task / p.groups, group = task % p.groups;
      float* result = p.result + task * outputs * depth;
      clear(result, outputs * depth);
      for (int64_t image = 0; image < p.batch; ++image) {
        padded.fill(lane, image, group);
        const float* grad =
            p.output.lanes[lane] + image * p.output.image_stride + group * outputs * positions;
        for (int64_t top = 0; top < positions; top += band) {
          const Band b{top,
                       smaller(top + band, positions),
                       phase.width,
                       grad,
                       positions,
                       padded.data(),
                       phase.origins.data,
                       padded.steps(),
                       result,
                       depth};
          for_tiles<4, 2, 1>(outputs, [&]<int Rows>(int64_t first) { add_rows<Rows>(b, first); });
        }
      }
    }
  });
}

}  // namespace batchrules::simd::BATCHRULES_ISA
