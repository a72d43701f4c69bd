// Where each tap of a filter reads, as the tables of simd::Plan.
#pragma once

#include "batchrules/kernels/convolution.h"
#include "batchrules/kernels/simd/convolution.h"

namespace batchrules::kernels {

class Geometry {
 public:
  // The sizes are the spatial ones. The plan points into this object.
  Geometry(at::IntArrayRef input, at::IntArrayRef output, at::IntArrayRef filter,
           const Window& window, bool transposed, bool on_planes);
  Geometry(const Geometry&) = delete;

  simd::Plan plan() const {
    return {padded_, places_.data(), phases_.data(), std::ssize(phases_),
            taps_,   input_width_,   strands_,       spacing_};
  }

 private:
  using Indices = std::vector<int64_t>;
  struct Tables {
    Indices outputs, origins, taps, shifts;
    int64_t width = 1;
  };

  static Indices combine(const Indices& outer, int64_t extent, const Indices& inner);
  void add_dimension(int64_t input, int64_t output, int64_t filter, int64_t stride, int64_t padding,
                     int64_t dilation, bool transposed);

  std::vector<Tables> tables_{{{0}, {0}, {0}, {0}}};
  Indices places_{0};
  int64_t padded_ = 1, taps_ = 1, strands_ = 1;
  const int64_t input_width_, spacing_;
  std::vector<simd::Phase> phases_;
};

}  // namespace batchrules::kernels
