#include "batchrules/kernels/simd/distances.h"

#include "batchrules/kernels/simd/vector.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// The index of the pair (i, i + 1).
int64_t first_pair(int64_t count, int64_t i) { return i * (2 * count - i - 1) / 2; }

template <class V>
INLINE V magnitude(V value) {
  return value < 0 ? -value : value;
}

template <Metric metric, class V>
INLINE V join(V a, V b) {
  return metric == Metric::kLargest ? (b > a ? b : a != a ? a : b != b ? b : a) : a + b;
}

// From point i to all later ones. Four chains hide the latency, and runs keep the sums short.
template <Metric metric, class T>
void measure(const Distances<T>& p, int64_t lane, int64_t i) {
  constexpr int64_t kRun = 256;
  const int64_t count = p.count, later = count - 1 - i;
  const T* points = p.points[lane] + i;
  T* result = p.result + lane * first_pair(count, count) + first_pair(count, i);
  for_vectors<T>(later, [&](int64_t j, auto part) INLINED {
    const auto add = [&](Vec<T>& sum, int64_t feature) INLINED {
      const Vec<T> gap = load(points + feature * count + 1 + j, part) - points[feature * count];
      sum = join<metric>(sum, metric == Metric::kEuclidean ? gap * gap : magnitude(gap));
    };
    Vec<T> all{};
    for (int64_t k = 0; k < p.features;) {
      const int64_t end = smaller(k + kRun, p.features);
      Vec<T> sums[4] = {};
      for (; k + 4 <= end; k += 4) {
        UNROLL for (int n = 0; n < 4; ++n) add(sums[n], k + n);
      }
      for (; k < end; ++k) add(sums[0], k);
      all = join<metric>(
          all, join<metric>(join<metric>(sums[0], sums[1]), join<metric>(sums[2], sums[3])));
    }
    store(result + j, all, part);
  });
  if (metric != Metric::kEuclidean) return;
  for (int64_t j = 0; j < later; ++j)
    result[j] = sizeof(T) == 4 ? __builtin_sqrtf(result[j]) : __builtin_sqrt(result[j]);
}

// Task i takes the points i and count - 1 - i, so that all tasks have as many pairs.
template <Metric metric, class T>
void by_metric(const Distances<T>& p) {
  const int64_t half = ceil_div(p.count, 2);
  parallel_for(p.lanes * half, p.count * p.features, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t i = task % half, mirrored = p.count - 1 - i;
      measure<metric>(p, task / half, i);
      if (mirrored != i) measure<metric>(p, task / half, mirrored);
    }
  });
}

// A task is a few features of one lane. Each pair pulls its two points opposite ways.
template <Metric metric, class T>
void by_metric(const DistancesBackward<T>& p) {
  constexpr int64_t kFeatures = 8;
  const int64_t count = p.count, blocks = ceil_div(p.features, kFeatures);
  parallel_for(p.lanes * blocks, count * count, [&](int64_t begin, int64_t end) {
    const Scratch<T> weights(count);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t lane = task / blocks, top = task % blocks * kFeatures,
                    features = smaller(kFeatures, p.features - top);
      T* result = p.result + (lane * p.features + top) * count;
      clear(result, features * count);
      for (int64_t i = 0; i + 1 < count; ++i) {
        const T *grad = p.grad[lane] + first_pair(count, i),
                *distances = p.distances[lane] + first_pair(count, i);
        for_vectors<T>(count - 1 - i, [&](int64_t j, auto part) INLINED {
          const Vec<T> g = load(grad + j, part), distance = load(distances + j, part);
          store(weights + j,
                metric != Metric::kEuclidean ? g
                : distance == 0              ? Vec<T>{}
                                             : g / distance,
                part);
        });
        for (int64_t k = 0; k < features; ++k) {
          const T* points = p.points[lane] + (top + k) * count + i;
          T* own = result + k * count + i;
          Vec<T> sum{};
          for_vectors<T>(count - 1 - i, [&](int64_t j, auto part) INLINED {
            const Vec<T> gap = *points - load(points + 1 + j, part), zero{};
            Vec<T> slope = metric == Metric::kEuclidean ? gap
                           : gap > 0                    ? zero + 1
                           : gap < 0                    ? zero - 1
                                                        : zero;
            if (metric == Metric::kLargest)
              slope = magnitude(gap) == load(distances + j, part) ? slope : zero;
            const Vec<T> pull = only<T>(slope * load(weights + j, part), part);
            store(own + 1 + j, load(own + 1 + j, part) - pull, part);
            sum += pull;
          });
          *own += total<T>(sum);
        }
      }
    }
  });
}

void choose(const auto& p) {
  if (p.metric == Metric::kManhattan) return by_metric<Metric::kManhattan>(p);
  p.metric == Metric::kEuclidean ? by_metric<Metric::kEuclidean>(p)
                                 : by_metric<Metric::kLargest>(p);
}

}  // namespace

// clang-format off
template <> void solve(const Distances<float>& p) { choose(p); }
template <> void solve(const Distances<double>& p) { choose(p); }
template <> void solve(const DistancesBackward<float>& p) { choose(p); }
template <> void solve(const DistancesBackward<double>& p) { choose(p); }
// clang-format on

}  // namespace batchrules::simd::BATCHRULES_ISA
