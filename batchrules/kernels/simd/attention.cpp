#include "batchrules/kernels/simd/attention.h"

#include "batchrules/kernels/simd/functions.h"
#include "batchrules/kernels/simd/panel.h"

namespace batchrules::simd::BATCHRULES_ISA {
namespace {

constexpr int64_t kQueries = 2 * kRowUnit;  // Rows of scores held at once.
constexpr float kHidden = -__builtin_inff();

// A task is one head of keys, with the heads of queries that use it.
struct Task {
  Task(const Scores& p, int64_t index)
      : lane(index / p.key_heads / p.batch),
        item(index / p.key_heads % p.batch),
        key_head(index % p.key_heads) {}

  template <class T>
  Matrix rows(const Heads<T>& heads, int64_t head, int64_t row = 0) const {
    return {heads.at(lane, item, head, row), heads.row_stride, 1};
  }

  int64_t lane, item, key_head;
};

// A packed operand with its own memory.
struct Operand : Packed {
  Operand(int64_t depth, int64_t columns)
      : Packed{nullptr, depth, columns}, memory(depth * pitch_of(columns)) {
    data = memory;
  }
  Scratch<float> memory;
};

// Rows a multiple of 512 bytes apart would compete for a few cache sets.
int64_t score_pitch(const Scores& p) { return pitch_of(p.keys) | kFloats; }

int64_t visible(const Scores& p, int64_t row) {
  return p.causal ? smaller(p.keys, row + 1) : p.keys;
}

// Calls body(head, first row, rows, keys that any of them sees).
template <class Body>
INLINE void for_blocks(const Scores& p, const Task& task, const Body& body) {
  const int64_t share = p.heads / p.key_heads, block = even_block(p.queries, kQueries, 8);
  for (int64_t head = task.key_head * share; head < (task.key_head + 1) * share; ++head) {
    for (int64_t top = 0; top < p.queries; top += block) {
      const int64_t rows = smaller(block, p.queries - top);
      body(head, top, rows, visible(p, top + rows - 1));
    }
  }
}

// Calls body(index, part, scaled and masked scores) over the visible part of a row of products.
template <class Body>
INLINE void for_scores(const Scores& p, const Task& task, int64_t head, int64_t row,
                       const float* products, const Body& body) {
  const float* mask = p.mask.data ? p.mask.at(task.lane, task.item, head, row) : nullptr;
  const float scale = p.scale;
  for_vectors<float>(visible(p, row), [&](int64_t j, auto part) INLINED {
    Floats scores = load(products + j, part) * scale;
    if (mask) scores += load(mask + j, part);
    // Both passes must round alike. Fused into what follows, a large score would miss its
    // logsumexp.
    asm("" : "+m"(scores));
    body(j, part, scores);
  });
}

// Zero from the first whole vector after `seen` up to `keys`. The callers store whole vectors.
INLINE void clear_unseen(float* row, int64_t seen, int64_t keys) {
  for (int64_t j = pitch_of(seen); j < keys; j += kFloats) store(row + j, Floats{});
}

INLINE Floats hide_rest(Floats scores, Whole) { return scores; }
INLINE Floats hide_rest(Floats scores, Part part) {
  return in_use<float>(part) ? scores : splat(kHidden);
}

int64_t cost(const Scores& p) { return p.queries * p.keys * ceil_div(p.features, 8); }

}  // namespace

template <>
void solve(const Attention& problem) {
  const Scores& p = problem.scores;
  const int64_t pitch = score_pitch(p);
  parallel_for(p.lanes * p.batch * p.key_heads, cost(p), [&](int64_t begin, int64_t end) {
    const Operand keys(p.features, p.keys), values(p.keys, p.features);
    const Scratch<float> weights(kQueries * pitch);
    for (int64_t index = begin; index < end; ++index) {
      const Task task(p, index);
      keys.fill(task.rows(p.key, task.key_head).transposed());
      values.fill(task.rows(p.value, task.key_head));
      for_blocks(p, task, [&](int64_t head, int64_t top, int64_t rows, int64_t seen) {
        multiply(task.rows(p.query, head, top), rows, p.features, keys, seen, weights, pitch);
        // Each step is a loop over rows, which lets their chains of latency overlap.
        float peaks[kQueries], sums[kQueries];
        const auto larger = [](Floats a, Floats b) INLINED { return a > b ? a : b; };
        for (int64_t r = 0; r < rows; ++r) {
          float* row = weights + r * pitch;
          Floats peak = splat(kHidden);
          for_scores(p, task, head, top + r, row, [&](int64_t j, auto part, Floats scores) INLINED {
            store(row + j, hide_rest(scores, part));
            peak = larger(hide_rest(scores, part), peak);
          });
          peaks[r] = fold<float>(peak, larger);
        }
        for (int64_t r = 0; r < rows; ++r) {
          float* row = weights + r * pitch;
          const float peak = peaks[r] = peaks[r] == kHidden ? 0 : peaks[r];
          const int64_t count = visible(p, top + r);
          Floats sum{};
          for (int64_t j = 0; j < count; j += kFloats) {
            const Floats weight = exp(load(row + j) - peak);
            store(row + j, weight);
            sum += weight;
          }
          clear_unseen(row, count, seen);
          sums[r] = total<float>(sum);
        }
        float* output = problem.output.at(task.lane, task.item, head, top);
        multiply({weights, pitch, 1}, rows, seen, values, p.features, output,
                 problem.output.row_stride);
        for (int64_t r = 0; r < rows; ++r, output += problem.output.row_stride) {
          const float sum = sums[r] == 0 ? 1 : sums[r], inverse = 1 / sum;
          *problem.logsumexp.at(task.lane, task.item, head, top + r) =
              peaks[r] + __builtin_logf(sum);
          for_vectors<float>(p.features, [&](int64_t j, auto part) INLINED {
            store(output + j, load(output + j, part) * inverse, part);
          });
        }
      });
    }
  });
}

// With W the weights and G the output's gradient, the scores' gradient is W * (G V' - sum(G *
// output)).
template <>
void solve(const AttentionBackward& problem) {
  const Scores& p = problem.scores;
  const int64_t pitch = score_pitch(p), features = p.features;
  parallel_for(p.lanes * p.batch * p.key_heads, cost(p), [&](int64_t begin, int64_t end) {
    const Operand keys_across(features, p.keys), values_across(features, p.keys),
        keys(p.keys, features);
    const Scratch<float> weights(kQueries * pitch), slopes(kQueries * pitch),
        block(kQueries * pitch_of(features));
    const Scratch<float> grad_keys(p.keys * features), grad_values(p.keys * features);
    for (int64_t index = begin; index < end; ++index) {
      const Task task(p, index);
      keys.fill(task.rows(p.key, task.key_head));
      keys_across.fill(task.rows(p.key, task.key_head).transposed());
      values_across.fill(task.rows(p.value, task.key_head).transposed());
      clear<float>(grad_keys, p.keys * features);
      clear<float>(grad_values, p.keys * features);
      for_blocks(p, task, [&](int64_t head, int64_t top, int64_t rows, int64_t seen) {
        const Matrix query = task.rows(p.query, head, top),
                     grad = task.rows(problem.grad, head, top);
        multiply(query, rows, features, keys_across, seen, weights, pitch);
        multiply(grad, rows, features, values_across, seen, slopes, pitch);
        float shifts[kQueries];
        for (int64_t r = 0; r < rows; ++r) {
          const float *g = grad.from(r, 0).data,
                      *output = problem.output.at(task.lane, task.item, head, top + r);
          Floats sum{};
          for_vectors<float>(features, [&](int64_t j, auto part) INLINED {
            sum += load(g + j, part) * load(output + j, part);
          });
          shifts[r] = total<float>(sum);
        }
        for (int64_t r = 0; r < rows; ++r) {
          float *weight = weights + r * pitch, *slope = slopes + r * pitch;
          const float logsumexp = *problem.logsumexp.at(task.lane, task.item, head, top + r),
                      shift = shifts[r], scale = p.scale;
          for_scores(
              p, task, head, top + r, weight, [&](int64_t j, auto part, Floats scores) INLINED {
                const Floats w = exp(scores - logsumexp);
                store(weight + j, only<float>(w, part));
                store(slope + j, only<float>(w * (load(slope + j, part) - shift) * scale, part));
              });
          clear_unseen(weight, visible(p, top + r), seen);
          clear_unseen(slope, visible(p, top + r), seen);
        }
        multiply({slopes, pitch, 1}, rows, seen, keys, features,
                 problem.grad_query.at(task.lane, task.item, head, top),
                 problem.grad_query.row_stride);
        const Packed right{block, rows, features};
        right.fill(query);
        multiply({slopes, 1, pitch}, seen, rows, right, features, grad_keys, features, true);
        right.fill(grad);
        multiply({weights, 1, pitch}, seen, rows, right, features, grad_values, features, true);
      });
      const auto write = [&](const float* sums, const Heads<float>& to) {
        unpack(sums, features, p.keys, features, to.at(task.lane, task.item, task.key_head),
               to.row_stride, 1);
      };
      write(grad_keys, problem.grad_key);
      write(grad_values, problem.grad_value);
    }
  });
}

}  // namespace batchrules::simd::BATCHRULES_ISA
