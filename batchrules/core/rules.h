// The registry, and the one header that a file of rules includes.
//
//   RULES(rules) { rules.add<softmax>("_softmax"); }
//
// Before any rule runs, core has stepped aside if nothing is batched at this level, applied the
// operator's autocast policy, and replaced an empty batch by one stand-in sample. B is 0 only for
// views and the few other operators that empty_batch.cpp names.
#pragma once

#include <functional>

#include "batchrules/core/adapter.h"
#include "batchrules/core/modes.h"

namespace batchrules {

using Handler = std::function<void(Call&)>;

// Where a handler sits in the dispatcher.
enum class Kind {
  // At a vmap level. It works on the physical tensors of Batched arguments, and its calls go to
  // the levels below.
  kRule,
  // At a vmap level. It works on logical tensors, and its calls are batched at this level too.
  kDecomposition,
  // At a vmap level, even if nothing is batched. It works as a rule does, with randomness().
  kRandom,
  // In front of every transform, and so above autograd. It works on logical tensors as the user's
  // own code does. Calling its own operator again would recurse.
  kRewrite,
  // The same, for the calls that have a sparse argument, which no other handler sees.
  kSparse,
};

// Operators are named as in torch.ops.aten, with the overload after a dot: "add.Tensor". One that
// this release of PyTorch lacks is skipped.
class Rules {
 public:
  explicit Rules(const char* file) : file_(file) {}

  // For families: one handler on the stack serves many operators, at no compile time for each.
  void handle(Kind kind, const Handler& handler, std::initializer_list<const char*> names);

  template <auto function, class... Names>
  void add(Names... names) {
    handle(Kind::kRule, adapter::boxed<function>, {names...});
  }
  template <auto function, class... Names>
  void decompose(Names... names) {
    handle(Kind::kDecomposition, adapter::boxed<function>, {names...});
  }
  template <auto function, class... Names>
  void random(Names... names) {
    handle(Kind::kRandom, adapter::boxed<function>, {names...});
  }
  template <auto function, class... Names>
  void rewrite(Names... names) {
    handle(Kind::kRewrite, adapter::boxed<function>, {names...});
  }
  // Batches the operator through PyTorch's own composite definition of it.
  void composite(std::initializer_list<const char*> names);

 private:
  const char* file_;
};

struct RuleFile {
  RuleFile(const char* file, void (*define)(Rules&));
};

// Registers everything, once. Registration is not safe beside running threads, so it is never
// undone: the switch is a flag that each kernel reads.
void install_rules();
// A line for each handler: name, kind and source file, between tabs. A skipped one is "absent".
const std::string& describe_rules();

// The calls that the handlers of an operator have taken on this thread, and how many of those they
// handed to PyTorch.
struct Tally {
  int64_t calls = 0, deferrals = 0;
};
Tally tally_of(const std::string& name);

}  // namespace batchrules

#define RULES(rules)                                                     \
  static void define_rules(::batchrules::Rules&);                        \
  static const ::batchrules::RuleFile rule_file(__FILE__, define_rules); \
  static void define_rules(::batchrules::Rules& rules)
