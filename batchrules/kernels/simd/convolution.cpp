#include "batchrules/kernels/simd/padded.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

constexpr int64_t kRows = 16 * kRowUnit;  // Output positions computed before they are written out.

// Each panel of output channels becomes [phase, tap, input channel, output channel].
void pack_filters(const Convolution& p, const Parts& parts, int64_t lanes, float* packed) {
  const int64_t panels = ceil_div(parts.outputs, kPanel), taps = p.plan.taps;
  const Filters& f = p.filters;
  parallel_for(lanes * parts.count * panels, parts.depth * kPanel, [&](int64_t begin, int64_t end) {
    const Scratch<int64_t> rows(parts.depth);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task / panels, part = block % parts.count,
                    left = task % panels * kPanel;
      const int64_t width =
          smaller(smaller(kPanel, parts.outputs - left), p.output.channels - part * parts.outputs);
      for (int64_t phase = 0, order = 0; phase < p.plan.phase_count; ++phase) {
        const List used = p.plan.phases[phase].taps;
        for (int64_t t = 0; t < used.size; ++t, ++order) {
          for (int64_t c = 0; c < parts.steps_a_tap; ++c)
            rows[c * taps + used[t]] = (order * parts.steps_a_tap + c) * pitch_of(width);
        }
      }
      const float* from = f.lanes[block / parts.count] + left * f.output_stride +
                          part * (parts.depthwise ? kFloats : 1) * f.group_stride;
      float* to = packed + block * parts.filter_size + left * parts.depth;
      const Matrix filters{from, 1, parts.depthwise ? f.group_stride : f.output_stride};
      if (parts.depthwise || (f.tap_stride == 1 && f.input_stride == taps)) {
        pack(filters, parts.depth, width, to, static_cast<const int64_t*>(rows));
      } else if (f.input_stride == 1 || f.output_stride == 1) {
        for (int64_t t = 0; t < taps; ++t) {
          pack({from + t * f.tap_stride, f.input_stride, f.output_stride}, parts.inputs, width,
               to + rows[t], pitch_of(width));
        }
      } else {
        for (int64_t c = 0; c < parts.inputs; ++c)
          pack(filters.from(c * f.input_stride, 0), taps, width, to, rows + c * taps);
      }
    }
  });
}

// One thread's buffers. Its tables list the rows of `images` images, phase by phase.
class Worker {
 public:
  Worker(const Convolution& p, const Parts& parts, int64_t images)
      : p_(p),
        parts_(parts),
        direct_(p.output.channel_stride == 1 && p.output.position_stride == p.output.channels &&
                (!parts.depthwise || p.output.channels % kFloats == 0)),
        pitch_(direct_ ? p.output.channels : pitch_of(smaller(kPanel, parts.outputs))),
        padded_(p.plan, p.input, images, parts.inputs),
        steps_(parts.depth),
        sources_(images * p.output.positions),
        targets_(images * p.output.positions),
        cursors_(p.plan.phase_count),
        sums_(direct_ ? 0 : kRows * pitch_),
        images_(images) {
    int64_t step = 0, row = 0;
    for (int64_t index = 0; index < p.plan.phase_count; ++index) {
      const Phase& phase = p.plan.phases[index];
      for (int64_t t = 0; t < phase.taps.size; ++t) {
        for (int64_t c = 0; c < parts.steps_a_tap; ++c)
          steps_[step++] = phase.shifts[t] * padded_.pitch + c;
      }
      for (int64_t image = 0; image < images; ++image) {
        for (int64_t i = 0; i < phase.outputs.size; ++i, ++row) {
          sources_[row] = image * padded_.image_size + phase.origins[i] * padded_.pitch;
          targets_[row] = (image * p.output.positions + phase.outputs[i]) * pitch_;
        }
      }
    }
  }

  // Images first, ..., first + count - 1, numbered through the lanes. They share these filters.
  void run(int64_t first, int64_t count, int64_t part, const float* filters) const {
    const int64_t inputs = smaller(parts_.inputs, p_.input.channels - part * parts_.inputs);
    for (int64_t i = 0; i < count; ++i) {
      padded_.load(i, (first + i) / p_.batch, (first + i) % p_.batch, part * parts_.inputs, inputs);
    }
    const int64_t outputs = smaller(parts_.outputs, p_.output.channels - part * parts_.outputs);
    const int64_t rows = count * p_.output.positions, block = even_block(rows, kRows, 2 * kRowUnit);
    for (int64_t left = 0; left < outputs; left += kPanel) {
      const int64_t channel = part * parts_.outputs + left, width = smaller(kPanel, outputs - left);
      const float* bias = p_.bias.data ? p_.bias[first / p_.batch] + channel : nullptr;
      clear<int64_t>(cursors_, p_.plan.phase_count);
      for (int64_t top = 0; top < rows; top += block) {
        const int64_t bottom = smaller(top + block, rows);
        float* sums =
            direct_ ? p_.result + (first * p_.output.positions + top) * pitch_ + channel : sums_;
        compute(top, bottom, filters + left * parts_.depth, width, bias, sums);
        if (!direct_) write(top, bottom, first, channel, width);
      }
    }
  }

 private:
  void compute(int64_t top, int64_t bottom, const float* filters, int64_t width, const float* bias,
               float* sums) const {
    int64_t targets[kRows];
    for (int64_t index = 0, base = 0, step = 0; index < p_.plan.phase_count; ++index) {
      const Phase& phase = p_.plan.phases[index];
      const int64_t start = base + cursors_[index], end = base + images_ * phase.outputs.size;
      int64_t rows = 0;
      for (; start + rows < end && targets_[start + rows] < bottom * pitch_; ++rows) {
        targets[rows] = targets_[start + rows] - top * pitch_;
      }
      const int64_t depth = phase.taps.size * parts_.steps_a_tap, block = even_block(depth, kDepth);
      for (int64_t k = 0; k == 0 || k < depth; k += block) {  // A phase without taps is the bias.
        const Panel panel{rows,
                          smaller(block, depth - k),
                          width,
                          padded_.data(),
                          sources_ + start,
                          steps_ + step + k,
                          filters + (step + k) * pitch_of(width),
                          sums,
                          targets,
                          k > 0,
                          bias};
        parts_.multiply(panel);
      }
      cursors_[index] += rows;
      base = end;
      step += depth;
    }
  }

  void write(int64_t top, int64_t bottom, int64_t first, int64_t channel, int64_t width) const {
    const Maps& out = p_.output;
    for (int64_t row = top, count = 0; row < bottom; row += count) {
      const int64_t image = first + row / out.positions, position = row % out.positions;
      count = smaller(bottom - row, out.positions - position);
      float* to = p_.result + image * out.channels * out.positions + channel * out.channel_stride +
                  position * out.position_stride;
      unpack(sums_ + (row - top) * pitch_, pitch_, count, width, to, out.position_stride,
             out.channel_stride);
    }
  }

  const Convolution& p_;
  const Parts& parts_;
  const bool direct_;  // With channels innermost, the sums are made in the result itself.
  const int64_t pitch_;
  const Padded padded_;
  const Scratch<int64_t> steps_, sources_, targets_, cursors_;
  const Scratch<float> sums_;
  const int64_t images_;
};

}  // namespace

template <>
void solve(const Convolution& p) {
  const Parts parts(p);
  const int64_t filter_lanes = p.filters.lanes.stride == 0 ? 1 : p.lanes;
  const Scratch<float> filters(filter_lanes * parts.count * parts.filter_size);
  pack_filters(p, parts, filter_lanes, filters);

  // A run is the images that share their parameters.
  const int64_t runs = filter_lanes == 1 && p.bias.stride == 0 ? 1 : p.lanes,
                length = p.lanes * p.batch / runs;
  const int64_t cuts = ceil_div(thread_count(), runs * parts.count);
  const int64_t images = images_at_once(ceil_div(length, cuts), p.output.positions),
                chunks = ceil_div(length, images);
  const int64_t cost = images * p.output.positions * parts.outputs * ceil_div(parts.depth, 16);
  parallel_for(runs * chunks * parts.count, cost, [&](int64_t begin, int64_t end) {
    const Worker worker(p, parts, images);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task % parts.count, start = task / parts.count % chunks * images,
                    run = task / parts.count / chunks;
      const float* own = filters + (run % filter_lanes * parts.count + part) * parts.filter_size;
      worker.run(run * length + start, smaller(images, length - start), part, own);
    }
  });
}

}  // namespace batchrules::simd::BATCHRULES_ISA
