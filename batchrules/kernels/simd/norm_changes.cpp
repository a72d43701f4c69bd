// The second-order terms of the norms. norm.h has the formulas.
#include "batchrules/kernels/simd/slab.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// Means over the elements that share statistics. Each Sums has those of a value, and of it times n.
// The mean of dx changes no result of a centred norm, so it is taken out first: rounding leaves n a
// small mean, which it would magnify.
struct Means {
  Sums dx, s, turned;  // `turned` is grad * dweight.
  double s_dx = 0;

  // The change of x's gradient is rstd * (turned + s * by_s + dx * by_dx + n * by_n + constant).
  double by_s(double rstd) const { return -rstd * dx.second; }
  double by_dx(double rstd) const { return -rstd * s.second; }
  double by_n(double rstd) const {
    return -turned.second - rstd * (s_dx - dx.first * s.first - 3 * dx.second * s.second);
  }
  double constant(double rstd) const {
    return rstd * (s.second * dx.first + dx.second * s.first) - turned.first;
  }
};

template <class T>
INLINE Vec<T> load_or(const auto* data, int64_t i, auto part, T absent) {
  return data ? load(data + i, part) : splat(absent);
}

template <class S, class T = Real<S>>
void change_row(const RowNormChanges<S>& p, int64_t lane, int64_t row, T* of_weight) {
  const int64_t width = p.width, start = row * width, turn = row % p.period * width;
  const auto from = [](const auto* data, int64_t offset) { return data ? data + offset : nullptr; };
  const S *x = p.x[lane] + start, *grad = from(p.grad[lane], start),
          *dx = from(p.changes.of_x[lane], start);
  const T *weight = from(p.weight[lane], turn), *dweight = from(p.changes.of_weight[lane], turn),
          *dbias = from(p.changes.of_bias[lane], turn);
  const T mean = p.mean.data ? p.mean[lane][row] : 0, rstd = p.rstd[lane][row];
  const auto normal = [&](int64_t i, auto part)
                          INLINED { return (load(x + i, part) - mean) * rstd; };
  const auto scaled = [&](int64_t i, auto part)
                          INLINED { return load(grad + i, part) * load_or<T>(weight, i, part, 1); };
  const auto means_of = [&](const auto& values) INLINED {
    const Sums sums = sum_vectors<T>(width, [&](int64_t i, auto part) INLINED {
      const Vec<T> value = values(i, part);
      return Terms<T>{value, value * normal(i, part)};
    });
    return Sums{p.mean.data ? sums.first / width : 0, sums.second / width};
  };

  const auto of_dx = [&](int64_t i, auto part) INLINED { return Terms<T>{load(dx + i, part)}; };
  const T drift = dx && p.mean.data ? sum_vectors<T>(width, of_dx).first / width : 0;
  const auto change = [&](int64_t i, auto part)
                          INLINED { return load_or<T>(dx, i, part, 0) - drift; };

  Means m;
  if (dx) m.dx = means_of(change);
  if (p.changes.y || of_weight) {
    S* y = p.changes.y ? p.changes.y + lane * p.rows * width + start : nullptr;
    const T shift = m.dx.first, slope = m.dx.second;
    for_vectors<T>(width, [&](int64_t i, auto part) INLINED {
      const Vec<T> n = normal(i, part), moved = (change(i, part) - shift - n * slope) * rstd;
      if (of_weight)
        store(of_weight + turn + i, load(of_weight + turn + i, part) + load(grad + i, part) * moved,
              part);
      if (y)
        store(y + i,
              moved * load_or<T>(weight, i, part, 1) + n * load_or<T>(dweight, i, part, 0) +
                  load_or<T>(dbias, i, part, 0),
              part);
    });
  }
  if (!p.grad_x) return;

  if (dx) {
    m.s = means_of(scaled);
    m.s_dx =
        sum_vectors<T>(width, [&](int64_t i, auto part)
                                  INLINED { return Terms<T>{scaled(i, part) * change(i, part)}; })
            .first /
        width;
  }
  if (dweight)
    m.turned = means_of([&](int64_t i, auto part)
                            INLINED { return load(grad + i, part) * load(dweight + i, part); });
  S* of_x = p.grad_x + lane * p.rows * width + start;
  const T by_s = m.by_s(rstd), by_dx = m.by_dx(rstd), by_n = m.by_n(rstd),
          constant = m.constant(rstd);
  for_vectors<T>(width, [&](int64_t i, auto part) INLINED {
    const Vec<T> by_grad = load_or<T>(dweight, i, part, 0) + load_or<T>(weight, i, part, 1) * by_s;
    store(of_x + i,
          (load(grad + i, part) * by_grad + change(i, part) * by_dx + normal(i, part) * by_n +
           constant) *
              rstd,
          part);
  });
}

template <class S, class T = Real<S>>
void by_rows(const RowNormChanges<S>& p) {
  parallel_for(
      p.lanes * p.chunks, 2 * p.rows / p.chunks * p.width, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          T* of_weight = p.grad_weight ? p.grad_weight + task * p.period * p.width : nullptr;
          if (of_weight) clear(of_weight, p.period * p.width);
          const int64_t chunk = task % p.chunks, last = (chunk + 1) * p.rows / p.chunks;
          for (int64_t row = chunk * p.rows / p.chunks; row < last; ++row)
            change_row(p, task / p.chunks, row, of_weight);
        }
      });
}

// The weights are constant along a plane, so each result is a sum of grad, dx, x and 1, with one
// coefficient a channel.
template <class S, class T>
void change_slab(const ChannelNormChanges<S>& p, const Slab<T>& slab) {
  const int64_t group = p.images.group, channels = slab.channels,
                first_group = (slab.set * p.images.channels + slab.start) / group;
  const S *x = p.x[slab.lane], *grad = p.grad[slab.lane], *dx = p.changes.of_x[slab.lane];
  const T *mean = p.mean[slab.lane] + first_group, *rstd = p.rstd[slab.lane] + first_group;
  const auto parameter = [&](const Lanes<T>& values, int64_t c, T absent) -> double {
    return values.data ? values[slab.lane][slab.start + c] : absent;
  };
  T* centre = slab.coefficients(0);
  for (int64_t c = 0; c < channels; ++c) centre[c] = mean[c / group];
  T* drift = slab.coefficients(8);
  clear(drift, channels);
  if (dx && !p.frozen) {
    slab.sum([&](auto at) INLINED { return Terms<T>{at.get(dx)}; });
    for (int64_t start = 0; start < channels; start += group) {
      double sum = 0;
      for (int64_t c = start; c < start + group; ++c) sum += slab.sums[c].first;
      for (int64_t c = start; c < start + group; ++c) drift[c] = sum / slab.group_size();
    }
  }
  const auto change = [&](auto at) INLINED { return at.get(dx) - at.of(drift); };

  // Of each channel: the sums of dx and of grad, each also times x - centre, and of grad * dx.
  Sums *of_dx = slab.sums + channels, *of_grad = of_dx + channels, *of_both = slab.sums;
  const auto sum_to = [&](Sums* sums, bool present, const auto& values) INLINED {
    if (present) {
      slab.sum([&](auto at) INLINED {
        return Terms<T>{values(at), values(at) * (at.get(x) - at.of(centre))};
      });
    }
    for (int64_t c = 0; c < channels; ++c) sums[c] = present ? slab.sums[c] : Sums{};
  };
  sum_to(of_dx, dx && !p.frozen, change);
  sum_to(of_grad, grad && !p.frozen, [&](auto at) INLINED { return at.get(grad); });
  if (grad && dx) {
    slab.sum([&](auto at) INLINED { return Terms<T>{at.get(grad) * change(at)}; });
  } else {
    sum_to(of_both, false, change);
  }

  T *y_by_dx = slab.coefficients(1), *y_by_x = slab.coefficients(2),
    *y_shift = slab.coefficients(3);
  T *by_grad = slab.coefficients(4), *by_dx = slab.coefficients(5), *by_x = slab.coefficients(6),
    *shift = slab.coefficients(7);
  for (int64_t start = 0; start < channels; start += group) {
    const double r = rstd[start / group], share = 1 / slab.group_size();
    Means m;
    const auto add = [&](Sums& to, const Sums& sums, double factor) {
      to.first += sums.first * factor * share;
      to.second += sums.second * factor * share * r;
    };
    for (int64_t c = start; c < start + group && !p.frozen; ++c) {
      add(m.dx, of_dx[c], 1);
      add(m.s, of_grad[c], parameter(p.weight, c, 1));
      add(m.turned, of_grad[c], parameter(p.changes.of_weight, c, 0));
      m.s_dx += of_both[c].first * parameter(p.weight, c, 1) * share;
    }
    for (int64_t c = start; c < start + group; ++c) {
      const double weight = parameter(p.weight, c, 1),
                   dweight = parameter(p.changes.of_weight, c, 0);
      y_by_dx[c] = weight * r;
      y_by_x[c] = (dweight - weight * r * m.dx.second) * r;
      y_shift[c] = parameter(p.changes.of_bias, c, 0) - weight * r * m.dx.first;
      by_grad[c] = (dweight + weight * m.by_s(r)) * r;
      by_dx[c] = m.by_dx(r) * r;
      by_x[c] = m.by_n(r) * r * r;
      shift[c] = m.constant(r) * r;
      if (!p.grad_weight) continue;
      p.grad_weight[slab.channel_index() + c] =
          r *
          (of_both[c].first - m.dx.first * of_grad[c].first - m.dx.second * r * of_grad[c].second);
    }
  }

  S *y = p.changes.y ? slab.output(p.changes.y) : nullptr,
    *of_x = p.grad_x ? slab.output(p.grad_x) : nullptr;
  // With known statistics, x and dx take no part in some terms, even if they are not finite.
  const bool y_has_x = !p.frozen || p.changes.of_weight.data, frozen = p.frozen;
  slab.each([&](auto at) INLINED {
    const Vec<T> zero{}, offset = at.get(x) - at.of(centre), moved = dx ? change(at) : zero;
    if (y)
      at.put(y,
             moved * at.of(y_by_dx) + (y_has_x ? offset : zero) * at.of(y_by_x) + at.of(y_shift));
    if (!of_x) return;
    const Vec<T> through_statistics =
        frozen ? zero : moved * at.of(by_dx) + offset * at.of(by_x) + at.of(shift);
    at.put(of_x, at.get(grad) * at.of(by_grad) + through_statistics);
  });
}

template <class S, class T = Real<S>>
void by_slabs(const ChannelNormChanges<S>& p) {
  for_slabs<T>(p.images, [&](const Slab<T>& slab) { change_slab(p, slab); });
}

}  // namespace

SOLVE_IN_ALL_TYPES(RowNormChanges, by_rows)
SOLVE_IN_ALL_TYPES(ChannelNormChanges, by_slabs)

}  // namespace batchrules::simd::BATCHRULES_ISA
