// Turns a typed function into one on the dispatcher's stack, from its signature alone.
//
// Schema type                 Parameter or result
// Tensor, Tensor?             Batched (unwrapped) or Tensor (as it is); undefined where absent
// Tensor[], Tensor?[]         std::vector of either
// int, SymInt, their lists    int64_t, SymInt, Dims, Shape
// bool[n], T?, anything else  std::array<bool, n>, std::optional<T>, what IValue::to gives
// several results             std::tuple
// several tensors, a Mask     a record of tensors, a record of bools (records.h)
// several options             a type with kValues, a constructor from them, and append_to(Stack&)
#pragma once

#include <numeric>

#include "batchrules/core/batched.h"
#include "batchrules/core/call.h"
#include "batchrules/core/records.h"

namespace batchrules::adapter {

template <class T, template <class...> class Template>
inline constexpr bool is_a = false;
template <template <class...> class Template, class... Args>
inline constexpr bool is_a<Template<Args...>, Template> = true;

template <class T>
T from_value(const IValue& value) {
  if constexpr (std::is_same_v<T, IValue>) {
    return value;
  } else if constexpr (std::is_same_v<T, Tensor>) {
    return value.isNone() ? Tensor() : value.toTensor();
  } else if constexpr (std::is_same_v<T, Batched>) {
    return Batched::unwrap(from_value<Tensor>(value));
  } else if constexpr (is_a<T, std::optional>) {
    return value.isNone() ? T() : T(from_value<typename T::value_type>(value));
  } else if constexpr (is_a<T, std::vector>) {
    T list;
    for (const auto& item : value.toListRef()) {
      list.push_back(from_value<typename T::value_type>(item));
    }
    return list;
  } else {
    return value.to<T>();
  }
}

// Reads a parameter from the front of `values`, and writes an argument to the end of a stack.
template <class T>
struct Parameter {
  static constexpr size_t kValues = 1;
  static T read(std::span<const IValue> values) { return from_value<T>(values[0]); }
  static void write(Stack& stack, const T& value) { stack.emplace_back(value); }
};

template <class T>
  requires requires { T::kValues; }
struct Parameter<T> {
  static constexpr size_t kValues = T::kValues;
  static T read(std::span<const IValue> values) { return T(values); }
  static void write(Stack& stack, const T& options) { options.append_to(stack); }
};

template <template <class> class Record>
  requires is_record<Record<Tensor>>
struct Parameter<Record<Tensor>> {
  static constexpr size_t kValues = kFields<Record>;
  static Record<Tensor> read(std::span<const IValue> values) {
    return make_record<Record>([&](size_t i) { return from_value<Tensor>(values[i]); });
  }
  static void write(Stack& stack, const Record<Tensor>& record) {
    stack.insert(stack.end(), fields(record).begin(), fields(record).end());
  }
};

template <template <class> class Record>
  requires is_record<Record<bool>>
struct Parameter<Record<bool>> {
  static constexpr size_t kValues = 1;
  // ATen's output_mask is a list.
  static Record<bool> read(std::span<const IValue> values) {
    if (values[0].isInt()) return members<Record>(values[0].toInt());
    const auto list = values[0].toListRef();
    return make_record<Record>([&](size_t i) { return i < list.size() && list[i].toBool(); });
  }
  static void write(Stack& stack, const Record<bool>& set) { stack.emplace_back(mask_of(set)); }
};

template <class... Args>
Stack to_stack(const Args&... args) {
  Stack stack;
  (Parameter<Args>::write(stack, args), ...);
  return stack;
}

template <class T>
IValue to_value(T result) {
  if constexpr (std::is_same_v<T, Batched>) {
    return result.wrap();
  } else if constexpr (std::is_same_v<T, std::vector<Batched>>) {
    c10::List<Tensor> list;
    for (const auto& item : result) list.push_back(item.wrap());
    return list;
  } else {
    return IValue(std::move(result));
  }
}

// Converts the leading values; the function may leave out trailing arguments that it ignores.
template <class Result, class... Args>
Result invoke(Result (*function)(Args...), std::span<const IValue> values) {
  constexpr size_t kWidths[] = {Parameter<std::decay_t<Args>>::kValues..., 0};
  const auto start = [&](size_t index) {
    return std::accumulate(kWidths, kWidths + index, size_t{0});
  };
  TORCH_INTERNAL_ASSERT(start(sizeof...(Args)) <= values.size());
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return function(Parameter<std::decay_t<Args>>::read(values.subspan(start(I)))...);
  }(std::index_sequence_for<Args...>());
}

// An empty std::optional hands the call to PyTorch.
template <class Result>
void deliver(Call& call, Result result) {
  if constexpr (is_a<Result, std::optional>) {
    result ? deliver(call, std::move(*result)) : call.stock();
  } else if constexpr (is_a<Result, std::tuple>) {
    std::apply([&](auto&... each) { call.finish({to_value(std::move(each))...}); }, result);
  } else if constexpr (is_record<Result>) {  // The operator may return just the first fields.
    const auto results = fields(result).first(call.schema().returns().size());
    call.finish({results.begin(), results.end()});
  } else {
    call.finish({to_value(std::move(result))});
  }
}

// A function without a result is the rule of an in-place operator, which returns `self`.
template <auto function>
void boxed(Call& call) {
  if constexpr (std::is_void_v<decltype(invoke(function, {}))>) {
    invoke(function, call.values());
    call.finish(call.schema().returns().empty() ? Stack{} : Stack{call[0]});
  } else {
    deliver(call, invoke(function, call.values()));
  }
}

}  // namespace batchrules::adapter
