#include "batchrules/kernels/geometry.h"

namespace batchrules::kernels {

Geometry::Geometry(at::IntArrayRef input, at::IntArrayRef output, at::IntArrayRef filter,
                   const Window& window, bool transposed, bool on_planes)
    : input_width_(input.back()), spacing_(transposed ? window.stride.back() : 1) {
  for (size_t d = 0; d < input.size(); ++d) {
    if (on_planes && !transposed && d + 1 == input.size()) strands_ = window.stride[d];
    add_dimension(input[d], output[d], filter[d], window.stride[d], window.padding[d],
                  window.dilation[d], transposed);
  }
  const auto list = [](const Indices& all) { return simd::List{all.data(), std::ssize(all)}; };
  for (const auto& each : tables_)
    phases_.push_back(
        {list(each.outputs), list(each.origins), list(each.taps), list(each.shifts), each.width});
}

// Row-major indices of the pairs: outer * extent + inner.
Geometry::Indices Geometry::combine(const Indices& outer, int64_t extent, const Indices& inner) {
  Indices all(outer.size() * inner.size());
  auto* next = all.data();
  for (const int64_t i : outer) {
    for (const int64_t j : inner) *next++ = i * extent + j;
  }
  return all;
}

// Output i and tap t read input i * stride - padding + t * dilation. Transposed, they read
// (i + padding - t * dilation) / stride, where that is whole.
void Geometry::add_dimension(int64_t input, int64_t output, int64_t filter, int64_t stride,
                             int64_t padding, int64_t dilation, bool transposed) {
  std::vector<Tables> phases(transposed ? stride : 1);
  for (int64_t i = 0; i < output; ++i) {
    auto& phase = phases[transposed ? (i + padding) % stride : 0];
    phase.outputs.push_back(i);
    phase.origins.push_back(transposed ? (i + padding) / stride : i * stride - padding);
  }
  for (int64_t t = 0; t < filter; ++t) {
    auto& phase = phases[transposed ? t * dilation % stride : 0];
    phase.taps.push_back(t);
    phase.shifts.push_back(transposed ? -(t * dilation / stride) : t * dilation);
  }
  int64_t low = 0, high = input - 1;
  for (const auto& phase : phases) {
    if (phase.outputs.empty() || phase.taps.empty()) continue;
    low =
        std::min(low, phase.origins.front() + std::min(phase.shifts.front(), phase.shifts.back()));
    high =
        std::max(high, phase.origins.back() + std::max(phase.shifts.front(), phase.shifts.back()));
  }
  // Origins all lie in the first strand, so a shift still adds to them once dealt.
  const int64_t length = simd::ceil_div(high - low + 1, strands_), extent = length * strands_;
  const auto dealt = [&](int64_t i) {
    return strands_ == 1 ? i : i % strands_ * length + i / strands_;
  };
  Indices places(input);
  for (int64_t i = 0; i < input; ++i) places[i] = dealt(i - low);
  for (auto& phase : phases) {
    for (auto& origin : phase.origins) origin = dealt(origin - low);
    for (auto& shift : phase.shifts) shift = dealt(shift);
  }

  std::vector<Tables> tables;
  for (const auto& outer : tables_) {
    for (const auto& inner : phases) {
      tables.push_back({combine(outer.outputs, output, inner.outputs),
                        combine(outer.origins, extent, inner.origins),
                        combine(outer.taps, filter, inner.taps),
                        combine(outer.shifts, extent, inner.shifts), std::ssize(inner.outputs)});
    }
  }
  tables_ = std::move(tables);
  places_ = combine(places_, extent, places);
  padded_ *= extent;
  taps_ *= filter;
}

}  // namespace batchrules::kernels
