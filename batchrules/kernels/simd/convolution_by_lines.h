// Convolution with vectors along the lines of a plane, for groups of so few channels that vectors
// over channels would be mostly empty, or would not repay the transposes.
#pragma once

#include "batchrules/kernels/simd/convolution.h"
#include "batchrules/kernels/simd/vector.h"

namespace batchrules::simd::BATCHRULES_ISA {

constexpr int kSums = kBytes == 64 ? 24 : 12;  // The registers left for sums.

// Hides how an address was made. The compiler would else rebuild it, from the stack, at each use.
INLINE void keep_apart(const float*& address) { asm("" : "+r"(address)); }

// sums[i][j] += left(i) * right(j). The shorter side is held in registers while the other passes.
template <int Rows, int Columns>
INLINE void add_products(Floats (&sums)[Rows][Columns], const auto& left, const auto& right) {
  constexpr bool kHoldsLeft = Rows < Columns;
  constexpr int kHeld = smaller(Rows, Columns), kPassing = larger(Rows, Columns);
  Floats held[kHeld];
  UNROLL for (int h = 0; h < kHeld; ++h) held[h] = kHoldsLeft ? left(h) : right(h);
  UNROLL for (int n = 0; n < kPassing; ++n) {
    const Floats passing = kHoldsLeft ? right(n) : left(n);
    UNROLL for (int h = 0; h < kHeld; ++h)(kHoldsLeft ? sums[h][n] : sums[n][h]) +=
        held[h] * passing;
  }
}

// Covers `count` items with tiles of these falling sizes: calls body<Size>(first) for each.
template <int... Sizes>
INLINE void for_tiles(int64_t count, const auto& body) {
  int64_t first = 0;
  const auto cover = [&]<int Size>() INLINED {
    for (; count - first >= Size; first += Size) body.template operator()<Size>(first);
  };
  (cover.template operator()<Sizes>(), ...);
}

// One group's input as [channels, padded positions], and the offsets that its taps read at.
class PaddedPlanes {
 public:
  PaddedPlanes(const Plan& plan, const Maps& maps, int64_t channels)
      : plan_(plan),
        maps_(maps),
        channels_(channels),
        // An odd number of cache lines spreads the channels over the cache's sets.
        pitch_((ceil_div(plan.padded_positions, kLine) | 1) * kLine),
        data_(channels * pitch_ + kFloats),  // The last vector may reach past the last line.
        steps_(channels * plan.taps) {
    clear<float>(data_, channels * pitch_ + kFloats);
    for (int64_t index = 0, step = 0; index < plan.phase_count; ++index) {
      const List shifts = plan.phases[index].shifts;
      for (int64_t c = 0; c < channels; ++c) {
        for (int64_t t = 0; t < shifts.size; ++t) steps_[step++] = c * pitch_ + shifts[t];
      }
    }
  }

  void fill(int64_t lane, int64_t image, int64_t group) const {
    const int64_t width = plan_.input_width, strands = plan_.strands, positions = maps_.positions;
    const int64_t* places = plan_.places;
    const float* from =
        maps_.lanes[lane] + image * maps_.image_stride + group * channels_ * positions;
    for (float *to = data_, *end = to + channels_ * pitch_; to != end; to += pitch_) {
      for (int64_t i = 0; i < positions; i += width, from += width) {
        if (strands == 1 && width >= kFloats) {
          float* line = to + places[i];
          const int64_t last = width - kFloats;
          for (int64_t j = 0; j < last; j += kFloats) store(line + j, load(from + j));
          store(line + last, load(from + last));
        } else if (strands == 1) {
          copy(from, width, to + places[i]);
        } else {
          deal(from, width, strands, to, places + i);
        }
      }
    }
  }

  const float* data() const { return data_; }
  const int64_t* steps() const { return steps_; }  // [phase, channel, tap]

 private:
  static INLINE void deal(const float* line, int64_t width, int64_t strands, float* to,
                          const int64_t* places) {
    int64_t i = 0;
    for (; strands == 2 && i + 2 * kFloats <= width; i += 2 * kFloats) {
      const Floats a = load(line + i), b = load(line + i + kFloats);
      store(to + places[i], shuffle<float>(a, b, [](int n) { return 2 * n; }));
      store(to + places[i + 1], shuffle<float>(a, b, [](int n) { return 2 * n + 1; }));
    }
    for (; i < width; ++i) to[places[i]] = line[i];
  }

  const Plan& plan_;
  const Maps& maps_;
  const int64_t channels_, pitch_;
  const Scratch<float> data_;
  const Scratch<int64_t> steps_;
};

}  // namespace batchrules::simd::BATCHRULES_ISA
