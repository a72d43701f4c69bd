// The stack of running torch.func transforms. Only core sees functorch's private headers.
#pragma once

#include <c10/util/FunctionRef.h>

#include "batchrules/core/types.h"

namespace batchrules {

enum class Transform { kVmap, kGrad, kJvp, kFunctionalize };
enum class Randomness { kError, kSame, kDifferent };

// The level of the innermost transform, or 0 where none runs.
int64_t current_level();
int64_t count_transforms(Transform kind);
bool innermost_is(Transform kind);
// Whether any running vmap has randomness="same".
bool any_vmap_shares_randomness();

// These five speak of the innermost transform, which must be a vmap.
SymInt batch_size();
Randomness randomness();
bool is_batched(const Tensor& tensor);
std::tuple<Tensor, std::optional<int64_t>> unwrap_batched(const Tensor& tensor);
Tensor wrap_batched(const Tensor& value, std::optional<int64_t> batch_dim);

// For operators that change a shape or strides in place: makes a batched tensor stand for `value`,
// [B, *S]. The tensor that it stood for is left alone.
void rebind(const Tensor& logical, Tensor value);

// Bit n is set if the vmap of level n batches the tensor.
uint64_t batch_levels(const Tensor& tensor);
// Bit n is set if level n records what is done with the tensor, and bit 0 if plain autograd does.
uint64_t recording_levels(at::TensorList tensors);
// Whether no level batches or differentiates the tensor.
bool is_constant(const Tensor& tensor);
// The tensor under every vmap and grad wrapper.
Tensor innermost_value(const Tensor& tensor);

// For each dimension of that tensor, the level of its vmap, or 0 if it is one of the sample's own.
Dims levels_by_dim(const Tensor& tensor);

using Action = c10::function_ref<void()>;
using TensorFunction = c10::function_ref<Tensors(const Tensors&)>;

// Runs `action` on plain tensors, as if no transform were running.
void without_transforms(Action action);
// Runs `action` with the innermost vmap reporting another batch size.
void with_batch_size(const SymInt& size, Action action);
// Runs `action`, from inside a vmap rule, with autocast off for the levels below this one.
void without_autocast_below(Action action);
// Runs `action`, from inside a kernel of any level, as if the user's function had called it.
void as_user_code(Action action);

// torch.func.vjp, for the inputs that are `wanted`. Absent cotangents count as zero.
Tensors pull_back(TensorFunction function, const Tensors& inputs, const std::vector<bool>& wanted,
                  const Tensors& cotangents);

// Runs `function` under torch.func's vmap in place of the older one behind is_grads_batched, which
// has rules for few operators, if that batches any of the inputs.
Tensors without_old_vmap(TensorFunction function, const Tensors& inputs);

// The level of the grad transform that wraps the tensor, or 0 if that transform has ended.
int64_t grad_level(const Tensor& tensor);
// Whether the backward pass that ends the torch.func.grad of this level is running.
bool in_last_backward(int64_t level);
// That pass records a graph only so that outer levels can. Nothing reads the graph of its own
// level, which would keep every activation and gradient alive, so this runs one level lower.
Tensors run_unrecorded(TensorFunction function, const Tensors& inputs);

}  // namespace batchrules
