// What both convolution kernels share: how the channels are cut, and the padded copy of the input.
#pragma once

#include "batchrules/kernels/simd/convolution.h"
#include "batchrules/kernels/simd/panel.h"

namespace batchrules::simd::BATCHRULES_ISA {

// A depthwise convolution is cut into parts of one vector of channels, and any other into its
// groups.
struct Parts {
  template <class Problem>
  explicit Parts(const Problem& p)
      : depthwise(p.groups > 1 && p.groups == p.input.channels && p.groups == p.output.channels),
        count(depthwise ? ceil_div(p.groups, kFloats) : p.groups),
        inputs(depthwise ? kFloats : p.input.channels / p.groups),
        outputs(depthwise ? kFloats : p.output.channels / p.groups),
        steps_a_tap(depthwise ? 1 : inputs),
        depth(p.plan.taps * steps_a_tap),
        filter_size(depth * pitch_of(outputs)) {}

  void multiply(const Panel& panel) const {
    depthwise ? multiply_by_column(panel) : BATCHRULES_ISA::multiply(panel);
  }

  bool depthwise;
  int64_t count, inputs, outputs, steps_a_tap, depth, filter_size;
};

// [positions, channels] of one image, from `channel` on.
inline Matrix image_of(const Maps& maps, int64_t lane, int64_t image, int64_t channel) {
  return {maps.lanes[lane] + image * maps.image_stride + channel * maps.channel_stride,
          maps.position_stride, maps.channel_stride};
}

// Small maps are taken several at a time, so that a filter is used for enough rows once loaded.
inline int64_t images_at_once(int64_t available, int64_t positions) {
  return even_block(available, larger(1, 256 / positions));
}

// [images, padded positions, pitch]. The padding is cleared once, and no load touches it.
class Padded {
 public:
  Padded(const Plan& plan, const Maps& maps, int64_t images, int64_t channels)
      // Rows a multiple of 512 bytes apart would compete for a few cache sets.
      : pitch(channels % 128 == 0 ? channels + kFloats : channels),
        image_size(plan.padded_positions * pitch),
        maps_(maps),
        data_(images * image_size),
        places_(maps.positions) {
    if (plan.padded_positions != maps.positions || channels == kFloats)
      clear<float>(data_, images * image_size);
    for (int64_t i = 0; i < maps.positions; ++i) places_[i] = plan.places[i] * pitch;
  }

  void load(int64_t slot, int64_t lane, int64_t image, int64_t channel, int64_t channels) const {
    pack(image_of(maps_, lane, image, channel), maps_.positions, channels,
         data_ + slot * image_size, static_cast<const int64_t*>(places_), false);
  }
  const float* data() const { return data_; }

  const int64_t pitch, image_size;

 private:
  const Maps& maps_;
  Scratch<float> data_;
  Scratch<int64_t> places_;
};

}  // namespace batchrules::simd::BATCHRULES_ISA
