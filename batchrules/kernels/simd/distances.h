// The distances between all pairs of points, and their gradient.
#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

enum class Metric { kManhattan, kEuclidean, kLargest };

// Points are [lanes, features, count], so that vectors run over the second point of a pair. The
// pairs of a lane are (0, 1), (0, 2), ..., (1, 2), ...
template <class T>
struct Distances {
  int64_t lanes, features, count;
  Metric metric;
  Lanes<T> points;
  T* result;
};

template <class T>
struct DistancesBackward {
  int64_t lanes, features, count;
  Metric metric;
  Lanes<T> points, distances, grad;
  T* result;  // Laid out as the points are.
};

}  // namespace batchrules::simd
