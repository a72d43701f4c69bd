// All that differs between the releases of PyTorch that we compile against.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/headeronly/version.h>

namespace batchrules {

// Autograd holds its nodes by std::shared_ptr up to 2.12, and by c10::intrusive_ptr since.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR <= 12
template <class Node = torch::autograd::Node>
using NodePtr = std::shared_ptr<Node>;
using WeakNodePtr = std::weak_ptr<torch::autograd::Node>;

// The deleter frees a long chain of nodes without recursion.
template <class Node, class... Args>
NodePtr<Node> make_node(Args&&... args) {
  return NodePtr<Node>(new Node(std::forward<Args>(args)...), torch::autograd::deleteNode);
}
#else
template <class Node = torch::autograd::Node>
using NodePtr = c10::intrusive_ptr<Node>;
using WeakNodePtr = c10::weak_intrusive_ptr<torch::autograd::Node>;

template <class Node, class... Args>
NodePtr<Node> make_node(Args&&... args) {
  return c10::make_intrusive<Node>(std::forward<Args>(args)...);
}
#endif

}  // namespace batchrules
