// While a sharded model runs, most of its weights are tensors without memory. This stands in front
// of every operator, forward and backward, and has Python fetch those that the operator is given.
#include <torch/library.h>

#include "batchrules/runner/journal.h"

namespace batchrules {
namespace {

using std::operator""sv;

// No tensor has this key. It comes after the watch's, and before functorch's.
constexpr auto kPagingKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;
constexpr c10::DispatchKeySet kBelowPaging(c10::DispatchKeySet::FULL_AFTER, kPagingKey);

// The runner's calls into Python are not leaves: their own operators are seen in turn.
bool reads_no_values(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return name == "aten::detach"sv || name == "batchrules::_factor"sv ||
         (name.starts_with("batchrules::") && schema.returns().empty() && !schema.is_mutable());
}

// A subclass may be a shard itself, which Python refuses.
bool may_be_absent(const Tensor& tensor) {
  const Tensor value = innermost_value(tensor);
  if (value.key_set().has(c10::DispatchKey::Python)) return true;
  const auto* memory = memory_of(value);
  return memory && memory->sym_nbytes() == 0 && value.sym_numel() != 0;
}

// Python gets all of the operator's tensors, so that none of them makes room for another.
void fetch(std::span<const IValue> values) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("batchrules::_fetch", "");
  Tensors tensors;
  any_tensor(values, [&](const Tensor& each) {
    tensors.push_back(innermost_value(each));
    return false;
  });
  Stack arguments{tensors};
  without_transforms([&] { op.callBoxedForDispatchKey(c10::DispatchKey::CPU, arguments); });
}

void page_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto& schema = op.schema();
  if (reads_no_values(schema)) return op.redispatchBoxed(keys & kBelowPaging, stack);
  TORCH_CHECK(!schema.name().starts_with("c10d::") && !schema.name().starts_with("_c10d_"),
              "the model or the loss calls ", schema.name(),
              ", for which the ranks of a sharded model would wait in vain: each runs its own "
              "number of passes. Exchange that outside the call.");
  const c10::impl::ExcludeDispatchKeyGuard outermost_only(kPagingKey);
  const auto values = std::span<const IValue>(*stack).last(schema.arguments().size());
  if (any_tensor(values, may_be_absent)) fetch(values);
  op.redispatchBoxed(keys & kBelowPaging, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&page_call>());
}

}  // namespace batchrules
