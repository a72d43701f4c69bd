#include "batchrules/kernels/simd/slab.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// The channels' sums over one group, each scaled by its weight if there are weights.
template <class T>
Sums group_mean(const Slab<T>& slab, int64_t start, const T* weight = nullptr) {
  Sums all;
  for (int64_t c = start; c < start + slab.images.group; ++c) {
    const double scale = weight ? weight[c] : 1;
    all.first += scale * slab.sums[c].first;
    all.second += scale * slab.sums[c].second;
  }
  return {all.first / slab.group_size(), all.second / slab.group_size()};
}

template <class T>
const T* own_channels(const Slab<T>& slab, const Lanes<T>& values) {
  return values.data ? values[slab.lane] + slab.start : nullptr;
}

// y = (x - centre) * scale + shift. The variance is summed around a first estimate of the mean, so
// a large mean costs no accuracy.
template <class S, class T>
void normalise(const ChannelNorm<S, T>& p, const Slab<T>& slab) {
  const int64_t group = p.images.group;
  const S* x = p.x[slab.lane];
  const T *weight = own_channels(slab, p.weight), *bias = own_channels(slab, p.bias);
  const T *known_mean = own_channels(slab, p.known_mean),
          *known_variance = own_channels(slab, p.known_variance);
  T *centre = slab.coefficients(0), *scale = slab.coefficients(1), *shift = slab.coefficients(2);

  // The passes that find their data in cache fetch what comes next, so memory is never idle.
  S* y = slab.output(p.y);
  const int64_t span = slab.span();

  if (known_mean) {
    copy(known_mean, slab.channels, centre);
  } else {
    slab.sum([&](auto at) INLINED { return Terms<T>{at.get(x)}; });
    for (int64_t start = 0; start < slab.channels; start += group) {
      const T estimate = group_mean(slab, start).first;
      for (int64_t c = start; c < start + group; ++c) centre[c] = estimate;
    }
    slab.sum([&](auto at) INLINED {
      at.expect(y);
      const Vec<T> offset = at.get(x) - at.of(centre);
      return Terms<T>{offset, offset * offset};
    });
  }
  for (int64_t start = 0, index = slab.group_index(); start < slab.channels;
       start += group, ++index) {
    const auto [rest, square] =
        known_mean ? Sums{0, known_variance[start]} : group_mean(slab, start);
    const double variance = !known_mean && square < rest * rest ? 0 : square - rest * rest;
    const double rstd = 1 / __builtin_sqrt(variance + p.eps);
    p.mean[index] = centre[start] + rest;
    p.rstd[index] = rstd;
    p.variance[index] = variance;
    for (int64_t c = start; c < start + group; ++c) {
      scale[c] = weight ? rstd * weight[c] : rstd;
      shift[c] = (bias ? bias[c] : 0) - rest * scale[c];
    }
  }

  slab.each([&](auto at) INLINED {
    at.expect(x, span);
    at.put(y, (at.get(x) - at.of(centre)) * at.of(scale) + at.of(shift));
  });
}

// grad_x = grad * scale + (x - centre) * slope + shift, where the last two come from the sums that
// also give the parameter gradients.
template <class S, class T>
void pull_back(const ChannelNormBackward<S, T>& p, const Slab<T>& slab) {
  const int64_t group = p.images.group,
                first_group = (slab.set * p.images.channels + slab.start) / group;
  const S *grad = p.grad[slab.lane], *x = p.x[slab.lane];
  const T* weight = own_channels(slab, p.weight);
  const T *mean = p.mean[slab.lane] + first_group, *rstd = p.rstd[slab.lane] + first_group;
  T *centre = slab.coefficients(0), *scale = slab.coefficients(1);
  T *slope = slab.coefficients(2), *shift = slab.coefficients(3);
  S* grad_x = p.grad_x ? slab.output(p.grad_x) : nullptr;

  for (int64_t g = 0, c = 0; c < slab.channels; ++g) {
    for (int64_t i = 0; i < group; ++i, ++c) {
      centre[c] = mean[g];
      scale[c] = weight ? rstd[g] * weight[c] : rstd[g];
    }
  }
  S* at_once = p.frozen ? grad_x : nullptr;
  slab.sum([&](auto at) INLINED {
    const Vec<T> g = at.get(grad);
    if (at_once) at.put(at_once, g * at.of(scale));
    return Terms<T>{g, g * (at.get(x) - at.of(centre))};
  });
  const int64_t index = slab.channel_index();
  for (int64_t g = 0, c = 0; c < slab.channels; ++g) {
    const Sums means = p.frozen ? Sums{} : group_mean(slab, c, weight);
    const double r = rstd[g];
    for (int64_t i = 0; i < group; ++i, ++c) {
      if (p.grad_weight) p.grad_weight[index + c] = slab.sums[c].second * r;
      if (p.grad_bias) p.grad_bias[index + c] = slab.sums[c].first;
      slope[c] = -means.second * r * r * r;
      shift[c] = -means.first * r;
    }
  }
  if (p.frozen || !grad_x) return;
  const int64_t span = slab.span();
  slab.each([&](auto at) INLINED {
    at.expect(x, span);
    at.expect(grad, span);
    const Vec<T> through_statistics = (at.get(x) - at.of(centre)) * at.of(slope) + at.of(shift);
    at.put(grad_x, at.get(grad) * at.of(scale) + through_statistics);
  });
}

template <class S, class T>
void forward(const ChannelNorm<S, T>& p) {
  for_slabs<T>(p.images, [&](const Slab<T>& slab) { normalise(p, slab); });
}

template <class S, class T>
void backward(const ChannelNormBackward<S, T>& p) {
  for_slabs<T>(p.images, [&](const Slab<T>& slab) { pull_back(p, slab); });
}

}  // namespace

SOLVE_IN_ALL_TYPES(ChannelNorm, forward)
SOLVE_IN_ALL_TYPES(ChannelNormBackward, backward)

}  // namespace batchrules::simd::BATCHRULES_ISA
