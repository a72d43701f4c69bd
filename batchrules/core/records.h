// Records name the tensors of a fused operator, in the order of its schema:
//
//   template <class T = Tensor>
//   struct Affine { T x{}, weight{}, bias{}; };
//
// Affine<> holds the tensors or their gradients, and Affine<bool> a set of them.
#pragma once

#include <span>

#include "batchrules/core/types.h"

namespace batchrules {

template <class T>
inline constexpr bool is_record = false;
template <template <class> class Record, class T>
inline constexpr bool is_record<Record<T>> = std::is_aggregate_v<Record<T>>;

template <template <class> class Record>
inline constexpr size_t kFields = sizeof(Record<char>);

template <template <class> class Record, class T>
std::span<const T> fields(const Record<T>& record) {
  static_assert(sizeof(record) == kFields<Record> * sizeof(T));
  return {reinterpret_cast<const T*>(&record), kFields<Record>};
}

// Field i is `field(i)`.
template <template <class> class Record, class Function>
auto make_record(const Function& field) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return Record<std::decay_t<decltype(field(0))>>{field(I)...};
  }(std::make_index_sequence<kFields<Record>>());
}

// Fields past the end of the list are undefined.
template <template <class> class Record>
Record<Tensor> named(const Tensors& tensors) {
  return make_record<Record>([&](size_t i) { return i < tensors.size() ? tensors[i] : Tensor(); });
}

template <template <class> class Record>
Tensors listed(const Record<Tensor>& record) {
  return {fields(record).begin(), fields(record).end()};
}

// A set as it crosses the dispatcher: bit i stands for field i.
using Mask = int64_t;
constexpr bool has(Mask mask, size_t index) { return (mask >> index & 1) != 0; }

template <template <class> class Record>
Record<bool> members(Mask mask) {
  return make_record<Record>([&](size_t i) { return has(mask, i); });
}

template <template <class> class Record>
Mask mask_of(const Record<bool>& set) {
  Mask mask = 0;
  for (size_t i = 0; i < kFields<Record>; ++i) mask |= Mask{fields(set)[i]} << i;
  return mask;
}

}  // namespace batchrules
