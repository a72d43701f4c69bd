#include "batchrules/kernels/simd/convolution_by_lines.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// One vector of a line: its offsets in the padded input and in an output plane.
struct Span {
  int64_t source, target;
};
constexpr int kMostSpans = 8;  // Of a tile, since each takes a register for its address.

// The input under so many stays in cache for all output channels. They are whole tiles.
constexpr int64_t kSpansAtOnce = 96;

// Some spans of one phase of a group.
struct Sweep {
  const Span *begin, *end;
  Part part;  // Of every span.
  const float* input;
  const int64_t* steps;
  int64_t depth;
  const float* filters;  // [depth, outputs]
  int64_t outputs;
  const float* bias;
  float* result;
  int64_t positions, spacing;
};

// Channels first, ..., first + Rows - 1, at as many spans at a time as the registers hold.
template <int Rows>
NOINLINE void sweep(const Sweep& s, int64_t first) {
  constexpr int kSpans = smaller(kMostSpans, kSums / Rows);
  for (const Span* spans = s.begin; spans < s.end; spans += kSpans) {
    const float* input[kSpans];
    Floats sums[Rows][kSpans];
    UNROLL for (int v = 0; v < kSpans; ++v) {
      input[v] = s.input + spans[v].source;
      keep_apart(input[v]);
      UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = splat(s.bias ? s.bias[first + r] : 0.F);
    }
    const float* filter = s.filters + first;
    for (const int64_t *step = s.steps, *end = step + s.depth; step != end;
         ++step, filter += s.outputs) {
      add_products(
          sums, [&](int r) INLINED { return splat(filter[r]); },
          [&](int v) INLINED { return load(input[v] + *step); });
    }
    const auto write = [&](const auto& put) INLINED {
      UNROLL for (int r = 0; r < Rows; ++r) {
        float* plane = s.result + (first + r) * s.positions;
        UNROLL for (int v = 0; v < kSpans; ++v) put(plane + spans[v].target, sums[r][v]);
      }
    };
    if (s.spacing == 1 && s.part.count == kFloats) {
      write([](float* to, Floats sum) INLINED { store(to, sum); });
    } else if (s.spacing == 1) {
      write([&](float* to, Floats sum) INLINED { store(to, sum, s.part); });
    } else {
      write([&](float* to, Floats sum) INLINED {
        float values[kFloats];
        store(values, sum);
        for (int i = 0; i < s.part.count; ++i) to[i * s.spacing] = values[i];
      });
    }
  }
}

class PlanesWorker {
 public:
  explicit PlanesWorker(const Convolution& p)
      : p_(p),
        inputs_(p.input.channels / p.groups),
        outputs_(p.output.channels / p.groups),
        padded_(p.plan, p.input, inputs_),
        filters_(inputs_ * p.plan.taps * outputs_),
        spans_(p.output.positions + p.plan.phase_count * kMostSpans),
        ends_(p.plan.phase_count) {
    for (int64_t index = 0, count = 0; index < p.plan.phase_count; ++index) {
      const Phase& phase = p.plan.phases[index];
      for (int64_t line = 0; line < phase.outputs.size; line += phase.width) {
        for (int64_t i = 0; i < phase.width; i += kFloats) {
          // The last vector of a line overlaps the one before, so that it is whole.
          const int64_t start = line + larger(0, smaller(i, phase.width - kFloats));
          spans_[count++] = {phase.origins[start], phase.outputs[start]};
        }
      }
      ends_[index] = count;
      // The last tile is filled up with the last span.
      for (const int64_t end = count + kMostSpans; count < end; ++count)
        spans_[count] = phase.outputs.size > 0 ? spans_[count - 1] : Span{};
    }
  }

  // `image` is numbered through the lanes.
  void run(int64_t image, int64_t group) {
    const int64_t lane = image / p_.batch, positions = p_.output.positions;
    padded_.fill(lane, image % p_.batch, group);
    pack(p_.filters.lanes[lane] + group * p_.filters.group_stride);
    const float* bias = p_.bias.data ? p_.bias[lane] + group * outputs_ : nullptr;
    float* result = p_.result + (image * p_.groups + group) * outputs_ * positions;
    for (int64_t index = 0, begin = 0, step = 0; index < p_.plan.phase_count; ++index) {
      const int64_t depth = inputs_ * p_.plan.phases[index].taps.size;
      const Part part = first<float>(p_.plan.phases[index].width);
      for (; begin < ends_[index]; begin += kSpansAtOnce) {
        const Sweep s{spans_ + begin,
                      spans_ + smaller(begin + kSpansAtOnce, ends_[index]),
                      part,
                      padded_.data(),
                      padded_.steps() + step,
                      depth,
                      filters_ + step * outputs_,
                      outputs_,
                      bias,
                      result,
                      positions,
                      p_.plan.spacing};
        for_tiles<6, 3, 2, 1>(outputs_, [&]<int Rows>(int64_t first) { sweep<Rows>(s, first); });
      }
      begin = ends_[index] + kMostSpans;
      step += depth;
    }
  }

 private:
  // In the order of the steps, with the output channels innermost.
  void pack(const float* from) {
    if (std::exchange(packed_, from) == from) return;
    const Filters& f = p_.filters;
    float* to = filters_;
    for (int64_t index = 0; index < p_.plan.phase_count; ++index) {
      const List taps = p_.plan.phases[index].taps;
      for (int64_t c = 0; c < inputs_; ++c) {
        for (int64_t t = 0; t < taps.size; ++t) {
          const float* tap = from + c * f.input_stride + taps[t] * f.tap_stride;
          for (int64_t o = 0; o < outputs_; ++o) *to++ = tap[o * f.output_stride];
        }
      }
    }
  }

  const Convolution& p_;
  const int64_t inputs_, outputs_;
  const PaddedPlanes padded_;
  const Scratch<float> filters_;
  const Scratch<Span> spans_;
  const Scratch<int64_t> ends_;  // Of each phase's spans.
  const float* packed_ = nullptr;
};

}  // namespace

template <>
void solve(const OnPlanes<Convolution>& p) {
  const int64_t cost =
      (p.input.channels * p.input.positions + p.output.channels * p.output.positions) / p.groups;
  parallel_for(p.lanes * p.batch * p.groups, cost, [&](int64_t begin, int64_t end) {
    PlanesWorker worker(p);
    for (int64_t task = begin; task < end; ++task) worker.run(task / p.groups, task % p.groups);
  });
}

}  // namespace batchrules::simd::BATCHRULES_ISA
