#include "batchrules/kernels/simd/padded.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// The product has a row for each (input channel, tap), a column for each output channel, and a step
// for each output position. It is transposed on its way to the result.
class GradientWorker {
 public:
  GradientWorker(const FilterGradient& p, const Parts& parts)
      : p_(p),
        parts_(parts),
        images_(images_at_once(p.batch, p.output.positions)),
        channels_(even_block(parts.steps_a_tap, larger(1, 2 * kDepth / p.plan.taps), kFloats)),
        pitch_(pitch_of(smaller(kPanel, parts.outputs))),
        padded_(p.plan, p.input, images_, parts.inputs),
        steps_(images_ * p.output.positions),
        sources_(channels_ * p.plan.taps),
        targets_(channels_ * p.plan.taps),
        grads_(kDepth * pitch_),
        sums_(channels_ * p.plan.taps * pitch_) {
    const Phase& phase = p.plan.phases[0];
    for (int64_t image = 0, step = 0; image < images_; ++image) {
      for (int64_t i = 0; i < phase.origins.size; ++i)
        steps_[step++] = image * padded_.image_size + phase.origins[i] * padded_.pitch;
    }
  }

  void run(int64_t lane, int64_t part) {
    const int64_t inputs = smaller(parts_.inputs, p_.input.channels - part * parts_.inputs);
    const int64_t outputs = smaller(parts_.outputs, p_.output.channels - part * parts_.outputs);
    for (int64_t first = 0; first < p_.batch; first += images_) {
      const int64_t count = smaller(images_, p_.batch - first);
      for (int64_t i = 0; i < count; ++i)
        padded_.load(i, lane, first + i, part * parts_.inputs, inputs);
      for (int64_t left = 0; left < outputs; left += kPanel) {
        panel(lane, first, count * p_.output.positions, part * parts_.outputs + left,
              smaller(kPanel, outputs - left));
      }
    }
  }

 private:
  void panel(int64_t lane, int64_t first, int64_t depth, int64_t channel, int64_t width) {
    const int64_t taps = p_.plan.taps, block = even_block(depth, kDepth, kFloats);
    float* result = p_.result + (lane * p_.output.channels + channel) * parts_.depth;
    for (int64_t c = 0; c < parts_.steps_a_tap; c += channels_) {
      const int64_t rows = list_rows(smaller(channels_, parts_.steps_a_tap - c));
      for (int64_t k = 0; k < depth; k += block) {
        const int64_t steps = smaller(block, depth - k);
        if (c == 0 || depth > block) pack_grads(lane, first, k, k + steps, channel, width);
        const Panel panel{rows,       steps,  width, padded_.data() + c, sources_ + 0,
                          steps_ + k, grads_, sums_, targets_ + 0,       k > 0};
        parts_.multiply(panel);
      }
      unpack(sums_, pitch_, rows, width, result + c * taps, 1, parts_.depth, first > 0);
    }
  }

  // Rows go tap by tap, so that a tile reads neighbouring channels, and land in the result's order.
  int64_t list_rows(int64_t channels) {
    const int64_t taps = p_.plan.taps;
    if (std::exchange(listed_, channels) == channels) return channels * taps;
    for (int64_t t = 0, row = 0; t < taps; ++t) {
      for (int64_t c = 0; c < channels; ++c, ++row) {
        sources_[row] = p_.plan.phases[0].shifts[t] * padded_.pitch + c;
        targets_[row] = (c * taps + t) * pitch_;
      }
    }
    return channels * taps;
  }

  void pack_grads(int64_t lane, int64_t first, int64_t begin, int64_t end, int64_t channel,
                  int64_t width) const {
    const int64_t positions = p_.output.positions, pitch = pitch_of(width);
    for (int64_t k = begin, count = 0; k < end; k += count) {
      count = smaller(end - k, positions - k % positions);
      const Matrix grad =
          image_of(p_.output, lane, first + k / positions, channel).from(k % positions, 0);
      pack(grad, count, width, grads_ + (k - begin) * pitch, pitch);
    }
  }

  const FilterGradient& p_;
  const Parts& parts_;
  const int64_t images_, channels_, pitch_;
  const Padded padded_;
  const Scratch<int64_t> steps_, sources_, targets_;
  const Scratch<float> grads_, sums_;
  int64_t listed_ = 0;
};

}  // namespace

template <>
void solve(const FilterGradient& p) {
  const Parts parts(p);
  const int64_t cost = p.batch * p.output.positions * parts.outputs * ceil_div(parts.depth, 16);
  parallel_for(p.lanes * parts.count, cost, [&](int64_t begin, int64_t end) {
    GradientWorker worker(p, parts);
    for (int64_t task = begin; task < end; ++task)
      worker.run(task / parts.count, task % parts.count);
  });
}

}  // namespace batchrules::simd::BATCHRULES_ISA
