#include "batchrules/core/given_indices.h"

#include <torch/csrc/autograd/generated/Functions.h>

namespace batchrules {
namespace {

template <class... Nodes>
bool is_one_of(const torch::autograd::Node& node) {
  return ((typeid(node) == typeid(Nodes)) || ...);
}

}  // namespace

bool indices_are_trusted() {
  using namespace torch::autograd::generated;
  const auto node = torch::autograd::get_current_node();
  // A hook runs as part of its node, and may call anything.
  return node && node->pre_hooks().empty() && node->tensor_pre_hooks().empty() &&
         node->post_hooks().empty() &&
         is_one_of<NllLossBackward0, NllLoss2DBackward0, EmbeddingBagBackward0,
                   MaxPool2DWithIndicesBackward0, MaxPool3DWithIndicesBackward0,
                   AdaptiveMaxPool2DBackward0, AdaptiveMaxPool3DBackward0,
                   FractionalMaxPool2DBackward0, FractionalMaxPool3DBackward0>(*node);
}

}  // namespace batchrules
