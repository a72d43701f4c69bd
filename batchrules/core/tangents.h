// Forward mode writes a tangent in place along with its tensor. That fails where the samples of a
// vmap have a tensor each and share the tangent.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "batchrules/core/types.h"

namespace batchrules {

// Forward mode stands such a tensor in for an absent tangent. It has no memory.
bool is_known_zero(const Tensor& tensor);

// Sets a new tensor's tangent, with room for all that the tensor has. Either may be absent.
void set_tangent(const Tensor& tensor, Tensor tangent);

// Whether the operator writes values to the tensor that is its first argument.
bool writes_self(const c10::OperatorHandle& op);
// Before such a write: gives each sample a copy of a tangent that is shared or a known zero, if
// nothing else refers to it.
void unshare_tangent(const Tensor& self);

// Whether it is a convolution with a bias, which may batch the result and not its tangent.
bool convolves(const c10::OperatorHandle& op);
// The same copy, for a result that nothing refers to yet. Its views may then be written too.
void unshare_new_tangent(const Tensor& result);

}  // namespace batchrules
