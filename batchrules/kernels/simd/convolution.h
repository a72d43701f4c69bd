// Convolution as products over shifted views. An image is copied once, with its padding and with
// its channels innermost; every tap of the filter is then an offset into that copy. Vectors run
// over channels, so they are full at any map size, stride and dilation. planes.h has the other way.
#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

// [lanes, batch, channels, positions], where channels or positions are contiguous.
struct Maps {
  Lanes<float> lanes;
  int64_t image_stride, channel_stride, position_stride;
  int64_t channels, positions;
};

struct List {
  const int64_t* data;
  int64_t size;
  int64_t operator[](int64_t index) const { return data[index]; }
};

// Output positions that use the same taps. A plain convolution has one phase, and a transposed one
// has one for each remainder of the stride. Offsets count positions of the padded input.
struct Phase {
  List outputs, origins;  // Each output position, in order, and its offset.
  List taps, shifts;      // Each tap's index in the filter, and what it adds to the offset.
  int64_t width;          // Of its lines: the outputs that differ in the last dimension alone.
};

struct Plan {
  int64_t padded_positions;
  const int64_t* places;  // The offset of each input position.
  const Phase* phases;
  int64_t phase_count, taps;
  // On planes, the outputs of a line have consecutive offsets. For that, a stride deals each line
  // of the input into `strands`. Transposed, it sets the outputs `spacing` apart instead.
  int64_t input_width, strands, spacing;
};

// Element (group, output channel, input channel, tap) of a lane's filters. Taps or channels are
// contiguous.
struct Filters {
  Lanes<float> lanes;
  int64_t group_stride, output_stride, input_stride, tap_stride;
};

// Depthwise means one channel in and out of each group.
struct Convolution {
  int64_t lanes, batch, groups;
  Plan plan;
  Maps input, output;
  Filters filters;
  Lanes<float> bias;
  float* result;  // Laid out as `output` says.
};

// result[lane, output channel, input channel in its group, tap], summed over a lane's batch.
// `output` holds the gradient of a plain convolution's output.
struct FilterGradient {
  int64_t lanes, batch, groups;
  Plan plan;
  Maps input, output;
  float* result;
};

// Either problem with vectors along the lines (planes.h). Positions must be contiguous.
template <class Problem>
struct OnPlanes : Problem {};

}  // namespace batchrules::simd
