// The family of operators that broadcast their tensor arguments and work element by element.
//
//   RULES(rules) { pointwise(rules, {"tanh", "tanh_", "tanh_backward"}); }
//
// An operator that writes its first argument is known by its schema, and so is a predicate: an
// argument named `condition` or `mask`, which takes no part in type promotion.
#pragma once

#include "batchrules/core/rules.h"

namespace batchrules {

struct Pointwise {
  // The kernel does not broadcast, so every argument is expanded to the result's shape, as a view.
  bool expands = false;
  // The kernel reads a second argument without dimensions in float32 where the result is narrower.
  bool keeps_scalar_precision = false;

  // The rule itself, for handlers that check something first.
  void operator()(Call& call) const;
};

inline void pointwise(Rules& rules, std::initializer_list<const char*> names, Pointwise how = {}) {
  rules.handle(Kind::kRule, how, names);
}

// Raises unless `self`, which the operator writes, has room for a result for each sample.
void check_writable(const Batched& self);

}  // namespace batchrules
