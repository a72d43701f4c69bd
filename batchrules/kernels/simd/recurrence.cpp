#include "batchrules/kernels/simd/recurrence.h"

#include <initializer_list>

#include "batchrules/kernels/simd/functions.h"
#include "batchrules/kernels/simd/panel.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

// One sequence at one step, and where its rows are in arrays of any width.
struct Cursor {
  const Sequences& s;
  int64_t lane, item, time;

  const float* state(const Lanes<float>& all) const {
    return all.data ? all[lane] + item * s.hidden : nullptr;
  }
  float* state(float* all) const { return all + (lane * s.batch + item) * s.hidden; }
  const float* step(const Lanes<float>& all, int64_t width, int64_t back = 0) const {
    return all.data ? all[lane] + ((time + (s.reverse ? back : -back)) * s.batch + item) * width
                    : nullptr;
  }
  float* step(float* all, int64_t width) const {
    return all ? all + ((lane * s.steps + time) * s.batch + item) * width : nullptr;
  }
};

// Starts loading these rows `steps` steps on. A block has more rows than the processor follows.
INLINE void prefetch_rows(const Sequences& s, int64_t steps, int64_t width,
                          std::initializer_list<const float*> rows) {
  const int64_t ahead = (s.reverse ? -steps : steps) * s.batch * width;
  for (const float* row : rows) {
    for (int64_t j = 0; row && j < width; j += kLine) prefetch(row + j, ahead);
  }
}

// A few sequences that share their weights, with their states h and c and their gates side by side.
struct Block {
  const Sequences& s;
  int64_t first, rows;
  const Packed& weight;
  float *h, *c, *gates;
  int64_t pitch, gate_pitch;

  // Calls body(cursor, h, c, gates) for each sequence, `step` steps from its start.
  template <class Body>
  INLINE void each(int64_t step, const Body& body) const {
    for (int64_t r = 0, lane = first / s.batch, item = first % s.batch; r < rows; ++r) {
      body(Cursor{s, lane, item, s.reverse ? s.steps - 1 - step : step}, h + r * pitch,
           c + r * pitch, gates + r * gate_pitch);
      if (++item == s.batch) item = 0, ++lane;
    }
  }
};

template <class Body>
void for_blocks(const Sequences& s, bool shared, bool transposed, const Body& body) {
  const int64_t width = gate_count(s.cell) * s.hidden, runs = shared ? 1 : s.lanes,
                length = s.lanes * s.batch / runs;
  const int64_t rows = even_block(ceil_div(length, ceil_div(thread_count(), runs)), 2 * kRowUnit),
                blocks = ceil_div(length, rows);
  // Rows a multiple of 512 bytes apart would compete for a few cache sets.
  const int64_t pitch = pitch_of(s.hidden) | kFloats, gate_pitch = pitch_of(width) | kFloats;
  parallel_for(runs * blocks, s.steps * rows * width * ceil_div(s.hidden, 16),
               [&](int64_t begin, int64_t end) {
                 const Scratch<float> packed(pitch * gate_pitch), h(rows * pitch), c(rows * pitch),
                     gates(rows * gate_pitch);
                 const Packed weight{packed, transposed ? s.hidden : width,
                                     transposed ? width : s.hidden};
                 for (int64_t task = begin; task < end; ++task) {
                   const int64_t run = task / blocks, start = task % blocks * rows;
                   const Matrix matrix{s.weight[run], s.hidden, 1};
                   if (task == begin || start == 0)
                     weight.fill(transposed ? matrix.transposed() : matrix);
                   body(Block{s, run * length + start, smaller(rows, length - start), weight, h, c,
                              gates, pitch, gate_pitch});
                 }
               });
}

void copy_or_clear(const float* from, int64_t count, float* to) {
  from ? copy(from, count, to) : clear(to, count);
}

// `added` is what the state adds to each gate.
INLINE void advance(const Recurrence& p, const Cursor& at, float* h, float* c, const float* added) {
  const int64_t n = at.s.hidden;
  const Cell cell = at.s.cell;
  float *gates = at.step(p.gates, gate_count(cell) * n), *inner = at.step(p.inner, n);
  float *y = at.step(p.y, n), *previous = at.step(p.previous, n);
  prefetch_rows(at.s, 1, gate_count(cell) * n, {gates});
  prefetch_rows(at.s, 1, n, {inner, y, previous});
  for_vectors<float>(n, [&](int64_t j, auto part) INLINED {
    const auto input = [&](int gate) INLINED { return load(gates + gate * n + j, part); };
    const auto state = [&](int gate) INLINED { return load(added + gate * n + j, part); };
    const auto keep = [&](int gate, Floats value)
                          INLINED { store(gates + gate * n + j, value, part); };
    const Floats before = load(h + j, part);
    Floats after;
    if (cell == Cell::kLstm) {
      const Floats i = sigmoid(input(0) + state(0)), f = sigmoid(input(1) + state(1));
      const Floats g = tanh(input(2) + state(2)), o = sigmoid(input(3) + state(3));
      const Floats memory = f * load(c + j, part) + i * g;
      keep(0, i), keep(1, f), keep(2, g), keep(3, o);
      store(c + j, memory, part);
      store(inner + j, memory, part);
      after = o * tanh(memory);
    } else if (cell == Cell::kGru) {
      const Floats r = sigmoid(input(0) + state(0)), z = sigmoid(input(1) + state(1));
      const Floats fresh = tanh(input(2) + r * state(2));
      keep(0, r), keep(1, z), keep(2, fresh);
      store(inner + j, state(2), part);
      after = fresh + z * (before - fresh);
    } else {
      const Floats sum = input(0) + state(0);
      after = cell == Cell::kTanh ? tanh(sum) : sum < 0 ? Floats{} : sum;
      keep(0, after);
    }
    store(previous + j, before, part);
    store(h + j, after, part);
    store(y + j, after, part);
  });
}

// h and c hold the states' gradients. In a GRU, h keeps the part that bypasses the gates.
INLINE void retreat(const RecurrenceBackward& p, const Cursor& at, bool is_first, float* h,
                    float* c, float* state_side) {
  const int64_t n = at.s.hidden, width = gate_count(at.s.cell) * n;
  const Cell cell = at.s.cell;
  const float *gates = at.step(p.gates, width), *inner = at.step(p.inner, n),
              *grad_y = at.step(p.grad_y, n);
  const float* before = cell != Cell::kLstm ? at.step(p.previous, n)
                        : is_first          ? at.state(p.first_c)
                                            : at.step(p.inner, n, 1);
  float *input_side = at.step(p.grad_input_side, width),
        *kept_side = at.step(p.grad_state_side, width);
  prefetch_rows(at.s, -1, width, {gates, input_side, kept_side});
  prefetch_rows(at.s, -1, n, {inner, grad_y, before});
  for_vectors<float>(n, [&](int64_t j, auto part) INLINED {
    const auto gate = [&](int index) INLINED { return load(gates + index * n + j, part); };
    const auto put = [&](int index, Floats of_input, Floats of_state) INLINED {
      store(input_side + index * n + j, of_input, part);
      store(state_side + index * n + j, of_state, part);
      if (kept_side) store(kept_side + index * n + j, of_state, part);
    };
    const auto both = [&](int index, Floats value) INLINED { put(index, value, value); };
    const Floats grad = grad_y ? load(h + j, part) + load(grad_y + j, part) : load(h + j, part);
    if (cell == Cell::kLstm) {
      const Floats i = gate(0), f = gate(1), g = gate(2), o = gate(3),
                   squashed = tanh(load(inner + j, part));
      const Floats memory = load(c + j, part) + grad * o * (1 - squashed * squashed);
      both(0, memory * g * i * (1 - i));
      both(1, memory * load(before + j, part) * f * (1 - f));
      both(2, memory * i * (1 - g * g));
      both(3, grad * squashed * o * (1 - o));
      store(c + j, memory * f, part);
    } else if (cell == Cell::kGru) {
      const Floats r = gate(0), z = gate(1), fresh = gate(2),
                   of_fresh = grad * (1 - z) * (1 - fresh * fresh);
      both(0, of_fresh * load(inner + j, part) * r * (1 - r));
      both(1, grad * (load(before + j, part) - fresh) * z * (1 - z));
      put(2, of_fresh, of_fresh * r);
      store(h + j, grad * z, part);
    } else {
      const Floats y = gate(0);
      both(0, cell == Cell::kTanh ? grad * (1 - y * y) : y <= 0 ? Floats{} : grad);
    }
  });
}

}  // namespace

template <>
void solve(const Recurrence& p) {
  const Sequences& s = p.sequences;
  const int64_t n = s.hidden;
  for_blocks(s, s.weight.stride == 0 && p.bias.stride == 0, true, [&](const Block& block) {
    block.each(0, [&](const Cursor& at, float* h, float* c, float*) {
      copy(at.state(p.first_h), n, h);
      copy_or_clear(at.state(p.first_c), n, c);
    });
    for (int64_t step = 0; step < s.steps; ++step) {
      multiply({block.h, block.pitch, 1}, block.rows, n, block.weight, block.weight.columns,
               block.gates, block.gate_pitch, false, p.bias[block.first / s.batch]);
      block.each(step, [&](const Cursor& at, float* h, float* c, float* added) {
        advance(p, at, h, c, added);
      });
    }
    block.each(0, [&](const Cursor& at, float* h, float* c, float*) {
      copy(h, n, at.state(p.last_h));
      if (p.last_c) copy(c, n, at.state(p.last_c));
    });
  });
}

template <>
void solve(const RecurrenceBackward& p) {
  const Sequences& s = p.sequences;
  const int64_t n = s.hidden;
  for_blocks(s, s.weight.stride == 0, false, [&](const Block& block) {
    block.each(0, [&](const Cursor& at, float* h, float* c, float*) {
      copy_or_clear(at.state(p.grad_last_h), n, h);
      copy_or_clear(at.state(p.grad_last_c), n, c);
    });
    for (int64_t step = s.steps - 1; step >= 0; --step) {
      block.each(step, [&](const Cursor& at, float* h, float* c, float* gates) {
        retreat(p, at, step == 0, h, c, gates);
      });
      multiply({block.gates, block.gate_pitch, 1}, block.rows, block.weight.depth, block.weight, n,
               block.h, block.pitch, s.cell == Cell::kGru);
    }
    block.each(0, [&](const Cursor& at, float* h, float* c, float*) {
      copy(h, n, at.state(p.grad_first_h));
      if (p.grad_first_c) copy(c, n, at.state(p.grad_first_c));
    });
  });
}

}  // namespace batchrules::simd::BATCHRULES_ISA
