#include "batchrules/core/pointwise.h"

#include <ATen/native/TypeProperties.h>

#include "batchrules/core/empty_batch.h"
#include "batchrules/core/overlap.h"
#include "batchrules/core/tangents.h"

namespace batchrules {
namespace {

struct Operand : Batched {
  size_t index;
  bool promotes;  // False for a predicate.

  bool is_number() const { return value.unsafeGetTensorImpl()->is_wrapped_number(); }
  // The sample has no dimensions, but the tensor that the kernel gets has.
  bool gains_dims(Pointwise how) const { return dim() == 0 && (batched() || how.expands); }
};
using Operands = c10::SmallVector<Operand, 4>;

Operands find_operands(Call& call) {
  Operands operands;
  const auto values = call.values();
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].isTensor() || !values[i].toTensor().defined()) continue;
    const auto& name = call.schema().arguments()[i].name();
    const bool promotes = name != "condition" && name != "mask";
    operands.push_back({Batched::unwrap(values[i].toTensor()), i, promotes});
  }
  return operands;
}

bool has_mixed_dtypes(const Operands& operands) {
  std::optional<ScalarType> seen;
  for (const auto& operand : operands) {
    if (!operand.promotes || operand.is_number()) continue;
    if (seen && *seen != operand.dtype()) return true;
    seen = operand.dtype();
  }
  return false;
}

// Runs the operator on samples of one element, which raises what the loop would about dtypes.
ScalarType result_dtype(Call& call, const Operands& operands) {
  Stack sample(call.values().begin(), call.values().end());
  without_transforms([&] {
    for (const auto& operand : operands) {
      if (operand.is_number()) continue;
      sample[operand.index] = at::ones(Dims(operand.dim(), 1), operand.value.options());
    }
    call.op().callBoxed(&sample);
  });
  return sample[0].toTensor().scalar_type();
}

ScalarType common_dtype(Call& call, const Operands& operands) {
  at::native::ResultTypeState state;
  for (const auto& operand : operands) {
    if (!operand.promotes) continue;
    state = at::native::update_result_type_state(call[operand.index].toTensor(), state);
  }
  return at::native::result_type(state);
}

// A sample without dimensions ranks below one with them in type promotion, and the batch dimension
// would lift it. Casts such operands, and returns the dtype that the result must be cast to.
std::optional<ScalarType> promote_as_samples(Call& call, Operands& operands, Pointwise how) {
  const ScalarType result = result_dtype(call, operands), common = common_dtype(call, operands);
  // Integers that give a floating result are converted straight to it, whatever their widths.
  if (at::isIntegralType(common, true) && !at::isIntegralType(result, true)) return std::nullopt;

  const bool all_scalars = std::all_of(operands.begin(), operands.end(), [](const auto& each) {
    return !each.promotes || each.dim() == 0;
  });
  std::optional<ScalarType> narrow_to;
  for (auto& operand : operands) {
    if (!operand.promotes || operand.is_number()) continue;
    if (!all_scalars && !operand.gains_dims(how)) continue;
    if (how.keeps_scalar_precision && operand.index == 1 && operand.dtype() != common &&
        at::isReducedFloatingType(common)) {
      operand.value = cast(operand.value, at::kFloat);
      narrow_to = result;
    } else {
      operand.value = cast(operand.value, common);
    }
  }
  return narrow_to;
}

// A CPU tensor may join those of another device only while it has no dimensions.
void gather_on_one_device(Call& call, Operands& operands, Pointwise how) {
  const auto away = std::find_if(operands.begin(), operands.end(),
                                 [](const auto& each) { return !each.value.is_cpu(); });
  if (away == operands.end()) return;
  for (auto& operand : operands) {
    if (operand.gains_dims(how) && operand.value.is_cpu() && !call.writes(operand.index)) {
      operand.value = operand.value.to(away->value.device());
    }
  }
}

// The batch dimension stays where it is if all operands with dimensions have it in one place.
int64_t line_up(Operands& operands, int64_t rank) {
  std::optional<int64_t> place;
  bool agree = true;
  for (const auto& operand : operands) {
    if (operand.value.dim() == 0) continue;
    if (!place) place = operand.batch_dim;
    agree &= operand.batched() && operand.batch_dim == place && operand.dim() == rank;
  }
  // Forward mode cannot bring a tangent that is known to be zero into another layout.
  const auto is_zero = [](const auto& each) { return is_known_zero(each.value); };
  if (agree && (place == 0 || std::ranges::none_of(operands, is_zero))) return *place;
  for (auto& operand : operands) operand.value = operand.aligned(rank);
  return 0;
}

void expand_all(Call& call, Operands& operands) {
  Shape shape;
  for (const auto& operand : operands) {
    shape = at::infer_size_symint(shape, operand.value.sym_sizes());
  }
  for (auto& operand : operands) {
    if (call.writes(operand.index) || operand.value.sym_sizes().equals(shape)) continue;
    operand.value = operand.value.expand_symint(shape);
  }
}

// PyTorch lets an inner vmap of one sample add to a tensor that it does not batch, as a loop does.
bool writes_sole_sample(Call& call, const Operands& operands) {
  return call.writes(0) && !operands[0].batched() && !on_stand_in() && batch_size() == 1 &&
         count_transforms(Transform::kVmap) > 1;
}

}  // namespace

void check_writable(const Batched& self) {
  RULE_CHECK(self.batched(),
             "vmap: inplace arithmetic cannot write a result for each sample into a tensor that "
             "all samples share. Use the out-of-place operator, or vmap over that tensor too.");
}

void Pointwise::operator()(Call& call) const {
  Operands operands = find_operands(call);
  if (writes_sole_sample(call, operands)) {
    for (const auto& operand : operands) {
      if (operand.batched()) call[operand.index] = operand.value.select(*operand.batch_dim, 0);
    }
    return call.dispatch();
  }
  int64_t rank = 0;
  bool lifts_scalar = false;
  for (const auto& operand : operands) {
    rank = std::max(rank, operand.dim());
    lifts_scalar |= operand.gains_dims(*this);
  }
  const IValue destination = call.writes(0) ? call[0] : IValue();
  if (!destination.isNone()) {
    check_writable(operands[0]);
    RULE_EXPECT(operands[0].dim() == rank, "the result has more dimensions than its destination");
    check_no_overlap(call);
  }
  std::optional<ScalarType> narrow_to;
  if (lifts_scalar && operands.size() > 1) {
    if (has_mixed_dtypes(operands)) narrow_to = promote_as_samples(call, operands, *this);
    gather_on_one_device(call, operands, *this);
  }

  // A destination without dimensions may have been promoted, and the result is then in a copy.
  const Tensor promoted =
      !destination.isNone() && operands[0].dtype() != destination.toTensor().scalar_type()
          ? operands[0].value
          : Tensor();

  const int64_t batch_dim = line_up(operands, rank);
  if (expands) expand_all(call, operands);
  for (auto& operand : operands) call[operand.index] = std::move(operand.value);
  call.dispatch();
  if (promoted.defined()) Batched::unwrap(destination.toTensor()).value.copy_(promoted);

  for (auto& result : call.values()) {
    if (!destination.isNone()) {
      result = destination;
    } else if (result.isTensor()) {
      const Tensor& value = result.toTensor();
      result = wrap_batched(narrow_to ? cast(value, *narrow_to) : value, batch_dim);
    }
  }
}

}  // namespace batchrules
