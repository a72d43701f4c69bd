// Turns a typed function into one on the dispatcher's stack, from its signature alone.
//
// Schema type                 Parameter or result
// Tensor, Tensor?             Batched (unwrapped) or Tensor (as it is); undefined where absent
// Tensor[], Tensor?[]         std::vector of either
// int, SymInt, their lists    int64_t, SymInt, Dims, Shape
// bool[n], T?, anything else  std::array<bool, n>, std::optional<T>, what IValue::to gives
// several results             std::tuple
#pragma once

#include "batchrules/core/batched.h"
#include "batchrules/core/call.h"

namespace batchrules::adapter {

template <class T, template <class...> class Template>
inline constexpr bool is_a = false;
template <template <class...> class Template, class... Args>
inline constexpr bool is_a<Template<Args...>, Template> = true;

template <class T>
T from_value(const IValue& value) {
  if constexpr (std::is_same_v<T, Tensor>) {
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
  TORCH_INTERNAL_ASSERT(sizeof...(Args) <= values.size());
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return function(from_value<std::decay_t<Args>>(values[I])...);
  }(std::index_sequence_for<Args...>());
}

// An empty std::optional hands the call to PyTorch.
template <class Result>
void deliver(Call& call, Result result) {
  if constexpr (is_a<Result, std::optional>) {
    result ? deliver(call, std::move(*result)) : call.stock();
  } else if constexpr (is_a<Result, std::tuple>) {
    std::apply([&](auto&... each) { call.finish({to_value(std::move(each))...}); }, result);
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
