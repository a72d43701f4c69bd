// Loops over images with one coefficient a channel, written once for both memory layouts.
#pragma once

#include "batchrules/kernels/simd/narrow.h"

namespace batchrules::simd::BATCHRULES_ISA {

// One vector of activations.
template <class T, class Use, bool Interleaved>
struct Place {
  int64_t offset, channel;
  Use use;

  INLINE Vec<T> get(const auto* data) const { return load(data + offset, use); }
  INLINE void put(auto* data, Vec<T> value) const { store(data + offset, value, use); }
  INLINE void expect(const auto* data, int64_t ahead = 0) const { prefetch(data, offset + ahead); }
  // From an array with one value for each channel of the slab.
  INLINE Vec<T> of(const T* values) const {
    return Interleaved ? load(values + channel, use) : splat(values[channel]);
  }
};

// One task: whole groups of channels in one set. It is small enough to stay in cache between passes
// wherever a group is.
template <class T>
struct Slab {
  const Images& images;
  int64_t lane, set, start, channels;  // The channels are start, ..., start + channels - 1.
  T* work;     // Room for 9 arrays of coefficients. sum() overwrites numbers 4 and 5.
  Sums* sums;  // Room for 3 a channel. sum() fills the first array.

  T* coefficients(int index) const { return work + index * channels; }
  // Where this slab's channels, or groups, start in a [lanes, sets, ...] array.
  int64_t channel_index() const { return (lane * images.sets() + set) * images.channels + start; }
  int64_t group_index() const { return channel_index() / images.group; }
  auto* output(auto* data) const {
    return data + lane * images.batch * images.channels * images.size;
  }
  // How far on the next slab usually is.
  int64_t span() const { return channels * images.size; }
  double group_size() const { return double(images.group) * count() * images.size; }

  template <class Body>
  INLINE void each(const Body& body) const {
    if (images.interleaved) {
      for (int64_t row = 0; row < count() * images.size; ++row) {
        for_vectors<T>(channels, [&](int64_t c, auto use) INLINED { body(across(row, c, use)); });
      }
      return;
    }
    for (int64_t n = 0; n < count(); ++n) {
      for (int64_t c = 0; c < channels; ++c) {
        const int64_t plane = plane_offset(n, c);
        for_vectors<T>(images.size,
                       [&](int64_t i, auto use) INLINED { body(along(plane + i, c, use)); });
      }
    }
  }

  // Sums terms(place) for each channel.
  template <class Function>
  INLINE void sum(const Function& terms) const {
    for (int64_t c = 0; c < channels; ++c) sums[c] = {};
    images.interleaved ? sum_columns(terms) : sum_planes(terms);
  }

 private:
  int64_t count() const { return images.pooled ? images.batch : 1; }
  int64_t plane_offset(int64_t n, int64_t c) const {
    return ((set + n) * images.channels + start + c) * images.size;
  }
  template <class Use>
  INLINE static Place<T, Use, false> along(int64_t offset, int64_t c, Use use) {
    return {offset, c, use};
  }
  template <class Use>
  INLINE Place<T, Use, true> across(int64_t row, int64_t c, Use use) const {
    return {(set * images.size + row) * images.channels + start + c, c, use};
  }

  template <class Function>
  INLINE void sum_planes(const Function& terms) const {
    for (int64_t n = 0; n < count(); ++n) {
      for (int64_t c = 0; c < channels; ++c) {
        const int64_t plane = plane_offset(n, c);
        const Sums part = sum_vectors<T>(images.size, [&](int64_t i, auto use) INLINED {
          return terms(along(plane + i, c, use));
        });
        sums[c].first += part.first;
        sums[c].second += part.second;
      }
    }
  }

  // A few rows are added in registers, a run of them in T, and the runs in double.
  template <class Function>
  INLINE void sum_columns(const Function& terms) const {
    constexpr int64_t kFew = 8, kRun = 512;
    const int64_t rows = count() * images.size;
    T *firsts = coefficients(4), *seconds = coefficients(5);
    for (int64_t run = 0; run < rows; run += kRun) {
      clear(firsts, 2 * channels);
      for (int64_t row = run; row < smaller(run + kRun, rows); row += kFew) {
        const int64_t end = smaller(row + kFew, rows);
        for_vectors<T>(channels, [&](int64_t c, auto use) INLINED {
          Terms<T> few;
          for (int64_t r = row; r < end; ++r) few.add(terms(across(r, c, use)), Whole{});
          store(firsts + c, load(firsts + c, use) + few.first, use);
          store(seconds + c, load(seconds + c, use) + few.second, use);
        });
      }
      for (int64_t c = 0; c < channels; ++c) {
        sums[c].first += firsts[c];
        sums[c].second += seconds[c];
      }
    }
  }
};

template <class T, class Body>
void for_slabs(const Images& images, const Body& body) {
  const int64_t sets = images.lanes * images.sets();
  const int64_t per_channel = images.batch / images.sets() * images.size;
  // Interleaved channels are split only to occupy the threads, since that breaks up the rows.
  const int64_t wish =
      images.interleaved
          ? round_up(ceil_div(images.channels, ceil_div(thread_count(), sets)), kWidth<T>)
          : ceil_div(2048, per_channel);
  const int64_t width = smaller(round_up(wish, images.group), images.channels);
  const int64_t slabs = ceil_div(images.channels, width);
  parallel_for(sets * slabs, width * per_channel, [&](int64_t begin, int64_t end) {
    const Scratch<T> work(9 * width);
    const Scratch<Sums> sums(3 * width);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t set = task / slabs, start = task % slabs * width;
      body(Slab<T>{images, set / images.sets(), set % images.sets(), start,
                   smaller(width, images.channels - start), work, sums});
    }
  });
}

}  // namespace batchrules::simd::BATCHRULES_ISA
