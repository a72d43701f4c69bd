// The steps of one recurrent layer in one direction. Threads divide the sequences, so they never
// wait for each other.
#pragma once

#include "batchrules/kernels/simd/support.h"

namespace batchrules::simd {

enum class Cell { kLstm, kGru, kTanh, kRelu };

constexpr int64_t gate_count(Cell cell) {
  return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1;
}

// Sequences are [lanes, steps, batch, width] and states [lanes, batch, hidden].
struct Sequences {
  int64_t lanes, steps, batch, hidden;
  Cell cell;
  bool reverse;
  Lanes<float> weight;  // [gates * hidden, hidden]
};

struct Recurrence {
  Sequences sequences;
  Lanes<float> bias, first_h, first_c;
  float* gates;  // In: what the input adds to each gate. Out: the gates.
  // `inner` is an LSTM's cell state, and what the state adds to a GRU's new gate.
  float *y, *previous, *inner, *last_h, *last_c;
};

// The gates' gradients differ between the input's side and the state's side only in a GRU.
struct RecurrenceBackward {
  Sequences sequences;
  Lanes<float> grad_y, grad_last_h, grad_last_c, first_c, gates, previous, inner;
  float *grad_input_side, *grad_state_side, *grad_first_h, *grad_first_c;
};

}  // namespace batchrules::simd
