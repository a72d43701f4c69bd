#include "batchrules/kernels/simd/pool.h"

#include "batchrules/kernels/simd/panel.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// The inputs begin, begin + dilation, ... before end that one output looks at.
struct Span {
  Span(const PoolAxis& axis, int64_t output) : begin(output * axis.stride - axis.padding) {
    end = smaller(begin + (axis.window - 1) * axis.dilation + 1, axis.input);
    while (begin < 0) begin += axis.dilation;
  }
  int64_t begin, end;
};

INLINE void find_peak(const MaxPool& p, const float* x, Span layers, Span rows, Span columns,
                      float* to_peak, float* to_place) {
  const auto row_start = [&](int64_t layer, int64_t row) {
    return (layer * p.down.input + row) * p.across.input;
  };
  Floats peak = splat(-__builtin_inff()),
         place = splat<float>(row_start(layers.begin, rows.begin) + columns.begin);
  for (int64_t layer = layers.begin; layer < layers.end; layer += p.deep.dilation) {
    for (int64_t row = rows.begin; row < rows.end; row += p.down.dilation) {
      const int64_t start = row_start(layer, row);
      for (int64_t at = start + columns.begin; at < start + columns.end; at += p.across.dilation) {
        const Floats value = load(x + at * kFloats), here = splat<float>(at);
        place = value > peak ? here : value != value ? here : place;
        peak = value > peak ? value : value != value ? value : peak;
      }
    }
  }
  store(to_peak, peak);
  store(to_place, place);
}

INLINE void store_indices(int64_t* to, Floats places, Whole) {
  typedef int64_t Indices __attribute__((vector_size(2 * kBytes), aligned(8)));
  *reinterpret_cast<Indices*>(to) =
      __builtin_convertvector(__builtin_convertvector(places, Vec<int32_t>), Indices);
}

INLINE void store_indices(int64_t* to, Floats places, Part part) {
  for (int i = 0; i < part.count; ++i) to[i] = places[i];
}

}  // namespace

// A vector holds one position of several planes, so there are no branches on values. Positions are
// carried as floats, which the caller has checked to be exact.
template <>
void solve(const MaxPool& p) {
  const int64_t inputs = p.deep.input * p.down.input * p.across.input;
  const int64_t outputs = p.deep.output * p.down.output * p.across.output;
  parallel_for(ceil_div(p.planes, kFloats), kFloats * inputs, [&](int64_t begin, int64_t end) {
    const Scratch<float> x(inputs * kFloats), peaks(outputs * kFloats), places(outputs * kFloats);
    for (int64_t first = begin * kFloats; first < end * kFloats; first += kFloats) {
      const int64_t planes = smaller(kFloats, p.planes - first);
      pack({p.x + first * inputs, 1, inputs}, inputs, planes, x, kFloats);
      for (int64_t h = 0, output = 0; h < p.deep.output; ++h) {
        for (int64_t i = 0; i < p.down.output; ++i) {
          const Span layers(p.deep, h), rows(p.down, i);
          for (int64_t j = 0; j < p.across.output; ++j, output += kFloats) {
            find_peak(p, x, layers, rows, Span(p.across, j), peaks + output, places + output);
          }
        }
      }
      unpack(peaks, kFloats, outputs, planes, p.y + first * outputs, 1, outputs);
      unpack(places, kFloats, outputs, planes, peaks, 1, outputs);
      int64_t* indices = p.indices + first * outputs;
      for_vectors<float>(planes * outputs, [&](int64_t i, auto part) INLINED {
        store_indices(indices + i, load(peaks + i, part), part);
      });
    }
  });
}

}  // namespace batchrules::simd::BATCHRULES_ISA
