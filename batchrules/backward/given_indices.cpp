#include "batchrules/backward/given_indices.h"

#include <torch/csrc/autograd/function.h>

namespace batchrules {

// Only generated nodes have a number after their name.
bool indices_are_trusted() {
  const auto node = torch::autograd::get_current_node();
  return node && node->name().ends_with("Backward0");
}

}  // namespace batchrules
