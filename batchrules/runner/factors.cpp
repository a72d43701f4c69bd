// Factored gradients. One sample's gradient of a weight matrix is L^T R, for two matrices with a
// row for each of its T tokens, and that of a table is T rows with their indices. Before the last
// backward pass of a run, this rewires its graph so that the layers hand those factors to Python
// and skip the product. Python forms it where that is smaller. Any other use of a parameter still
// sends it a dense gradient.
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include <unordered_set>

#include "batchrules/core/fused_autograd.h"
#include "batchrules/core/indices.h"
#include "batchrules/core/releases.h"
#include "batchrules/runner/outbox.h"

namespace batchrules {
namespace {

namespace autograd = torch::autograd;
namespace nodes = torch::autograd::generated;
using autograd::Edge;
using autograd::Node;

template <class Kind>
Kind* as(Node& node) {
  return typeid(node) == typeid(Kind) ? static_cast<Kind*>(&node) : nullptr;
}

template <class... Kinds>
bool is_any(Node& node) {
  return (as<Kinds>(node) || ...);
}

// A hook must see the gradient that it sees in a loop.
bool has_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() ||
         !node.post_hooks().empty() || !node.retains_grad_hooks().empty();
}

Dims sizes_at(const Edge& edge) {
  return C10_AS_INTARRAYREF_SLOW(edge.function->input_metadata(edge.input_nr).shape_as_dim_vector())
      .vec();
}

Dims fixed(const Shape& sizes) { return C10_AS_INTARRAYREF_SLOW(sizes).vec(); }

// Where the elements of a tensor lie in a parameter, counted as if that were contiguous.
struct View {
  int64_t parameter;
  Edge leaf;
  int64_t width;  // Of the parameter as a matrix, with a row for each first index.
  Dims sizes, strides;
  int64_t offset;

  // The view that output `index` of `node` is of this one.
  std::optional<View> through(Node& node, int64_t index, const Dims& result) const {
    View view = *this;
    view.sizes = result;
    const auto wrapped = [&](int64_t dim) { return c10::maybe_wrap_dim(dim, std::ssize(sizes)); };
    if (as<nodes::TBackward0>(node)) {
      std::ranges::reverse(view.strides);
    } else if (const auto* swap = as<nodes::TransposeBackward0>(node)) {
      std::swap(view.strides[wrapped(swap->dim0)], view.strides[wrapped(swap->dim1)]);
    } else if (const auto* order = as<nodes::PermuteBackward0>(node)) {
      for (size_t i = 0; i < sizes.size(); ++i) view.strides[i] = strides[wrapped(order->dims[i])];
    } else if (const auto* slice = as<nodes::SliceBackward0>(node)) {
      const int64_t dim = wrapped(slice->dim), start = slice->start.value_or(0).expect_int();
      view.offset += strides[dim] * (start < 0 ? std::max<int64_t>(start + sizes[dim], 0) : start);
      view.strides[dim] *= slice->step.expect_int();
    } else if (const auto* split = as<nodes::SplitBackward0>(node)) {
      view.offset += strides[wrapped(split->dim)] * index * split->split_size.expect_int();
    } else if (const auto* parts = as<nodes::SplitWithSizesBackward0>(node)) {
      for (int64_t i = 0; i < index; ++i) {
        view.offset += strides[wrapped(parts->dim)] * parts->split_sizes[i].expect_int();
      }
    } else if (as<nodes::ExpandBackward0>(node)) {
      view.strides = std::get<1>(at::inferExpandGeometry(sizes, strides, result));
    } else if (const auto reshaped =
                   at::detail::computeStride(sizes, strides, at::IntArrayRef(result))) {
      view.strides = *reshaped;
    } else {
      return std::nullopt;
    }
    return view;
  }
};

bool is_view_or_cast(Node& node) {
  using namespace nodes;
  if (as<ToCopyBackward0>(node)) {
    const auto& options = node.input_metadata(0).options();
    return options.device() == as<ToCopyBackward0>(node)->self_options.device() &&
           at::isFloatingType(options.dtype().toScalarType());
  }
  return is_any<TBackward0, TransposeBackward0, PermuteBackward0, SliceBackward0, SplitBackward0,
                SplitWithSizesBackward0, ExpandBackward0, ViewBackward0, UnsafeViewBackward0,
                ReshapeAliasBackward0, UnsqueezeBackward0, SqueezeBackward0, SqueezeBackward1,
                SqueezeBackward2, AliasBackward0, CloneBackward0>(node);
}

// Whole rows of a parameter, which a layer uses as its weight or as the transpose of that.
struct Block {
  int64_t parameter;
  Edge leaf;
  int64_t first;
  bool transposed;
  // If defined, the weight is a constant one with the parameter's rows copied to these of its own.
  Tensor places = {};

  void emit(const char* name, const Tensors& tensors, const Stack& options = {}) const {
    send_use({name, parameter, first, tensors, options});
  }

  // The same for a use of so many rows, which may be all.
  void emit_rows(int64_t rows, const char* name, const Tensors& tensors,
                 const Stack& options) const {
    Use use{name,
            parameter,
            first,
            tensors,
            options,
            sizes_at(leaf),
            leaf.function->input_metadata(0).options().dtype().toScalarType()};
    if (first != 0 || rows != use.whole[0]) use.whole.clear();
    send_use(std::move(use));
  }

  // The gradient of the weight [P, D] is left^T right, for [*, P] and [*, D]. One is the gradient
  // of the layer's output, and the other its input.
  void emit_outer(const Tensor& left, const Tensor& right, bool grad_is_left = true) const {
    const Tensors factors = transposed ? Tensors{right, left} : Tensors{left, right};
    if (places.defined())
      return emit("batchrules::_placed_outer", {factors[0], factors[1], places});
    emit_rows(factors[0].size(-1), "batchrules::_outer", factors, {grad_is_left != transposed});
  }
};

// Matrices of a parameter, which a layer uses as a stack [G, P, D], or the transposes of those.
struct Experts {
  Block block;
  int64_t count, height;  // Of the parameter's matrices, and of the rows that each takes.
  Tensor numbers = {};    // [G], if the stack was gathered from them.

  // [G, T, P] and [G, T, D]. Or [T, P] and [T, D], with the ends of each matrix's tokens.
  void emit(const Tensor& left, const Tensor& right, const Tensor& ends = {}) const {
    block.emit("batchrules::_experts",
               {block.transposed ? right : left, block.transposed ? left : right, ends, numbers},
               {count, height});
  }
};

using Listener = std::function<void(const Tensor& grad)>;

void stand_before(Node& node, const Edge& edge) {
  const auto& metadata = edge.function->input_metadata(edge.input_nr);
  node.add_input_metadata(metadata.options(), metadata.shape_as_dim_vector(), false, false,
                          metadata.grad_dtype());
  node.add_next_edge(edge);
}

// Stands before a parameter. All its uses lead here, so the engine runs this after the last.
struct Sink final : Node {
  Sink(const Edge& leaf, int64_t parameter) : parameter(parameter) { stand_before(*this, leaf); }

  Tensors apply(Tensors&& grads) override {
    send_rest(parameter, grads[0]);
    return Tensors(1);
  }

  const int64_t parameter;
};

// Stands before a node, and hears the gradient of its first output. Its other edges lead
// to the parameters, so that the engine runs it even where the node has nothing left to do.
struct Tap final : Node {
  Tap(const Edge& edge, std::vector<std::pair<Edge, Listener>> outlets) {
    stand_before(*this, edge);
    for (auto& [leaf, listener] : outlets) {
      add_next_edge(leaf);
      listeners.push_back(std::move(listener));
    }
  }

  Tensors apply(Tensors&& grads) override {
    for (const auto& listener : listeners) {
      if (grads[0].defined()) listener(grads[0]);
    }
    grads.resize(num_outputs());
    return std::move(grads);
  }

  std::vector<Listener> listeners;
};

// Gives a node its checkpoint's handle back, so that a second pass does not hold the tensor.
struct Restore final : autograd::FunctionPostHook {
  Restore(autograd::SavedVariable& place, autograd::SavedVariable handle)
      : place(place), handle(std::move(handle)) {}

  Tensors operator()(const Tensors& results, const Tensors&) override {
    if (handle) place = *std::exchange(handle, std::nullopt);
    return results;
  }

  autograd::SavedVariable& place;
  std::optional<autograd::SavedVariable> handle;
};

// A checkpoint gives out a saved tensor once in a pass, so it is saved anew for the node itself.
Tensor peek(Node& node, autograd::SavedVariable& saved, const NodePtr<>& owner = nullptr) {
  const Tensor tensor = saved.unpack(owner);
  if (!saved.has_hooks()) return tensor;
  node.add_post_hook(std::make_unique<Restore>(
      saved, std::exchange(saved, autograd::SavedVariable(tensor, /*is_output=*/false))));
  return tensor;
}

class Rewiring {
 public:
  explicit Rewiring(at::TensorList parameters) : recomputed_tokens(parameters.size()) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      const auto accumulator = autograd::impl::try_get_grad_accumulator(parameters[i]);
      if (!accumulator || has_hooks(*accumulator)) continue;
      sinks_[accumulator.get()] = make_node<Sink>(Edge(accumulator, 0), i);
      if (parameters[i].is_floating_point() && parameters[i].dim() > 1)
        leaves_[accumulator.get()] = i;
    }
  }

  // Tells whether some parameter has other uses beside one that gives factors.
  bool run(const NodePtr<>& root) {
    std::vector<Node*> waiting{root.get()};
    std::unordered_map<Node*, NodePtr<>> taps;  // For each node seen, its tap if it has one.
    while (!waiting.empty()) {
      Node& node = *waiting.back();
      waiting.pop_back();
      for (Edge& edge : node.next_edges()) {
        if (!edge.function) continue;
        ++uses_[edge.function.get()];
        const auto [place, fresh] = taps.try_emplace(edge.function.get());
        if (fresh) {
          waiting.push_back(edge.function.get());
          place->second = rewire(edge.function);
        }
        if (place->second && edge.input_nr == 0) edge = Edge(place->second, 0);
      }
    }
    taps.try_emplace(root.get());
    for (const auto& [node, tap] : taps) {
      if (!sinks_.contains(node)) lead_to_sinks(*node);
      if (tap) lead_to_sinks(*tap);
    }
    return std::ranges::any_of(factored_, [&](Node* leaf) { return uses_[leaf] > 1; });
  }

  Dims recomputed_tokens;  // By parameter.

 private:
  void lead_to_sinks(Node& node) const {
    for (Edge& edge : node.next_edges()) {
      const auto sink = sinks_.find(edge.function.get());
      if (sink != sinks_.end()) edge = Edge(sink->second, 0);
    }
  }

  // With a Base, the result of such a node stands in for the parameter.
  template <class Base = void>
  std::optional<View> view_at(const Edge& edge) const {
    if (!edge.function) return std::nullopt;
    Node& node = *edge.function;
    const auto leaf = leaves_.find(&node);
    if (std::is_void_v<Base> ? leaf != leaves_.end()
                             : typeid(node) == typeid(Base) && !has_hooks(node)) {
      const Dims sizes = sizes_at(edge);
      const int64_t width = c10::multiply_integers(sizes.begin() + 1, sizes.end());
      const auto strides = c10::contiguous_strides(sizes);
      if (width < 2 || sizes[0] == 0) return std::nullopt;
      const int64_t parameter = leaf == leaves_.end() ? -1 : leaf->second;
      return View{parameter, edge, width, sizes, {strides.begin(), strides.end()}, 0};
    }
    if (!is_view_or_cast(node) || has_hooks(node)) return std::nullopt;
    const auto base = view_at<Base>(node.next_edge(0));
    if (!base || base->sizes.empty()) return std::nullopt;
    return base->through(node, edge.input_nr, sizes_at(edge));
  }

  static std::optional<Block> block_of(const View& view, int64_t rows, int64_t columns,
                                       int64_t row_stride, int64_t column_stride) {
    const bool transposed = row_stride == 1;
    if (transposed) std::swap(rows, columns), std::swap(row_stride, column_stride);
    if (columns != view.width || column_stride != 1 || row_stride != view.width ||
        view.offset % view.width != 0) {
      return std::nullopt;
    }
    return Block{view.parameter, view.leaf, view.offset / view.width, transposed};
  }

  // A matrix, or a stack that repeats one.
  template <class Base = void>
  std::optional<Block> matrix_at(const Edge& edge) const {
    const auto view = view_at<Base>(edge);
    if (!view || view->sizes.size() < 2) return std::nullopt;
    const size_t last = view->sizes.size() - 1;
    if (last > 1 && view->sizes[0] != 1 && view->strides[0] != 0) return std::nullopt;
    return block_of(*view, view->sizes[last - 1], view->sizes[last], view->strides[last - 1],
                    view->strides[last]);
  }

  // Filters [O, C, *K] or a table, as the matrix [O, C * K]. Lanes must share them.
  std::optional<Block> filters_at(const Edge& edge, bool in_lanes = false) const {
    auto view = view_at(edge);
    if (view && in_lanes) {
      if (view->sizes[0] != 1) return std::nullopt;
      view->sizes.erase(view->sizes.begin());
      view->strides.erase(view->strides.begin());
    }
    if (!view || view->sizes.size() < 2) return std::nullopt;
    const Dims matrix{view->sizes[0],
                      c10::multiply_integers(view->sizes.begin() + 1, view->sizes.end())};
    const auto strides =
        at::detail::computeStride(view->sizes, view->strides, at::IntArrayRef(matrix));
    if (!strides || (*strides)[0] == 1) return std::nullopt;
    return block_of(*view, matrix[0], matrix[1], (*strides)[0], (*strides)[1]);
  }

  // The same, or a constant matrix into which index_copy has put rows of a parameter.
  std::optional<Block> weight_at(const Edge& edge) const {
    if (const auto block = matrix_at(edge)) return block;
    const auto whole = matrix_at<nodes::IndexCopyBackward0>(edge);
    if (!whole) return std::nullopt;
    auto& copy = static_cast<nodes::IndexCopyBackward0&>(*whole->leaf.function);
    if (copy.dim != 0 || copy.next_edge(0).function || copy.index_.has_hooks()) return std::nullopt;
    auto block = filters_at(copy.next_edge(1));
    if (!block || sizes_at(whole->leaf).size() != 2) return std::nullopt;
    block->transposed = whole->transposed;
    block->places = copy.index_.unpack().flatten() - whole->first;
    return block;
  }

  template <class Base = void>
  std::optional<Experts> stack_at(const Edge& edge) const {
    const auto view = view_at<Base>(edge);
    if (!view || view->sizes.size() != 3) return std::nullopt;
    const bool transposed = view->strides[2] != 1;
    const int64_t inner = transposed ? 1 : 2, columns = view->sizes[inner], width = view->width,
                  each = view->sizes[1] * view->sizes[2];
    if (view->strides[0] != each || view->strides[3 - inner] != columns ||
        view->strides[inner] != 1 || each == 0 || width % columns != 0 || each % width != 0 ||
        view->offset % width != 0) {
      return std::nullopt;
    }
    return Experts{{view->parameter, view->leaf, view->offset / width, transposed},
                   view->sizes[0],
                   each / width};
  }

  // A stack, or `stack[numbers]`.
  std::optional<Experts> experts_at(const Edge& edge) const {
    if (const auto stack = stack_at(edge)) return stack;
    const auto used = stack_at<nodes::IndexBackward0>(edge);
    if (!used) return std::nullopt;
    auto& index = static_cast<nodes::IndexBackward0&>(*used->block.leaf.function);
    auto stack = stack_at(index.next_edge(0));
    Dims sizes = sizes_at(edge);
    if (used->block.transposed) std::swap(sizes[1], sizes[2]);
    if (!stack || sizes != sizes_at(used->block.leaf) || index.indices_.size() != 1 ||
        index.indices_[0].has_hooks()) {
      return std::nullopt;
    }
    stack->block.transposed ^= used->block.transposed;
    stack->numbers = index.indices_[0].unpack();
    return is_index(stack->numbers.scalar_type()) ? stack : std::nullopt;
  }

  // Returns the node's tap, if it needs one.
  NodePtr<> rewire(const NodePtr<>& owner) {
    Node& node = *owner;
    if (node.num_inputs() == 0 || is_empty(node)) return nullptr;
    auto* fused = dynamic_cast<Diverting*>(&node);
    if (fused && node.post_hooks().empty()) divert(*fused, node);
    if (has_hooks(node)) return nullptr;
    if (fused) {
      const std::string name = node.name();
      if (name == "batchrules::head_loss_node") head_loss(node, fused->saved());
      if (name == "batchrules::convolution_node") fused_convolution(node, *fused, false);
      if (name == "batchrules::convolution_backward_node") fused_convolution(node, *fused, true);
    } else if (auto* mm = as<nodes::MmBackward0>(node)) {
      product(node, 0, mm->self_, mm->mat2_);
    } else if (auto* bmm = as<nodes::BmmBackward0>(node)) {
      product(node, 0, bmm->self_, bmm->mat2_);
      stacked_product(node, bmm->self_, bmm->mat2_, nullptr);
    } else if (auto* grouped = as<nodes::GroupedMmBackward0>(node)) {
      if (node.input_metadata(0).shape_as_dim_vector().size() == 2)
        stacked_product(node, grouped->self_, grouped->mat2_, &grouped->offs_);
    } else if (auto* addmm = as<nodes::AddmmBackward0>(node); addmm && addmm->alpha.equal(1)) {
      product(node, 1, addmm->mat1_, addmm->mat2_);
    } else if (auto* mv = as<nodes::MvBackward0>(node)) {
      matrix_times_vector(*mv);
    } else if (auto* conv = as<nodes::ConvolutionBackward0>(node)) {
      convolution(*conv);
    } else if (auto* table = as<nodes::EmbeddingBackward0>(node)) {
      embedding(*table);
    } else if (auto* bags = as<nodes::EmbeddingBagBackward0>(node)) {
      embedding_bag(*bags, owner);
    }
    if (outlets_.empty()) return nullptr;
    return make_node<Tap>(Edge(owner, 0), std::exchange(outlets_, {}));
  }

  // The node will no longer compute the gradient of this input.
  void cut(Node& node, size_t input, const Block& block, Listener listener) {
    cut_.push_back(std::exchange(node.next_edges()[input], Edge()));
    outlets_.emplace_back(block.leaf, std::move(listener));
    factored_.insert(block.leaf.function.get());
    ++uses_[block.leaf.function.get()];
  }

  // Whether its output has no elements, or no one shape.
  static bool is_empty(Node& node) {
    const auto& metadata = node.input_metadata(0);
    return metadata.is_nested_tensor() ||
           c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(metadata.shape_as_dim_vector())) == 0;
  }

  // A plain step does not hold this use's input. It has a token for each row of its output.
  void note_recomputed(const Block& block, Node& node, int64_t features) {
    Dims sizes = C10_AS_INTARRAYREF_SLOW(node.input_metadata(0).shape_as_dim_vector()).vec();
    if (sizes.empty()) return;  // A backward operator has not been asked for this output.
    sizes[c10::maybe_wrap_dim(features, std::ssize(sizes))] = 1;
    recomputed_tokens[block.parameter] += c10::multiply_integers(sizes);
  }

  void divert(Diverting& fused, Node& node) {
    for (size_t input = 0; input < node.num_outputs(); ++input) {
      const auto block = fused.can_divert(input) ? weight_at(node.next_edge(input)) : std::nullopt;
      if (!block) continue;
      cut_.push_back(std::exchange(node.next_edges()[input], block->leaf));
      factored_.insert(block->leaf.function.get());
      if (fused.saves_by_hooks()) note_recomputed(*block, node, -1);
      const bool grad_is_left = node.name() != "batchrules::linear_backward_node";
      fused.divert(input, [block, grad_is_left](const Tensor& left, const Tensor& right) {
        block->emit_outer(left, right, grad_is_left);
      });
    }
  }

  // a b, where a is input `first` of the node and b the next.
  void product(Node& node, size_t first, autograd::SavedVariable& a, autograd::SavedVariable& b) {
    if (const auto block = weight_at(node.next_edge(first))) {
      if (b.has_hooks()) note_recomputed(*block, node, -2);
      cut(node, first, *block, [block, &node, &b](const Tensor& grad) {
        block->emit_outer(grad.mT(), peek(node, b).mT());
      });
    }
    if (const auto block = weight_at(node.next_edge(first + 1))) {
      if (a.has_hooks()) note_recomputed(*block, node, -1);
      cut(node, first + 1, *block, [block, &node, &a](const Tensor& grad) {
        block->emit_outer(peek(node, a), grad, /*grad_is_left=*/false);
      });
    }
  }

  // a b, where one is a stack. With `ends`, the other is one matrix that they cut into groups.
  void stacked_product(Node& node, autograd::SavedVariable& a, autograd::SavedVariable& b,
                       autograd::SavedVariable* ends) {
    for (const bool is_left : {true, false}) {
      const auto stack = experts_at(node.next_edge(!is_left));
      if (!stack) continue;
      const Dims sizes = sizes_at(node.next_edge(!is_left));
      const SymInt tokens = node.input_metadata(0).shape_as_dim_vector().end()[is_left ? -1 : -2];
      // Where every matrix has many tokens, the layer's own product is the quicker way to form it.
      if (!ends && tokens * (sizes[1] + sizes[2]) >= sizes[1] * sizes[2]) continue;
      auto* other = is_left ? &b : &a;
      if (other->has_hooks()) note_recomputed(stack->block, node, is_left ? -2 : -1);
      cut(node, !is_left, stack->block, [=, &node](const Tensor& grad) {
        const Tensor x = peek(node, *other), groups = ends ? peek(node, *ends) : Tensor();
        is_left ? stack->emit(grad.mT(), x.mT(), groups) : stack->emit(x, grad, groups);
      });
    }
  }

  // layers/head_loss.cpp saves x, the weight, the bias and the target, and then its four results.
  void head_loss(Node& node, std::span<autograd::SavedVariable> saved) {
    const auto block = matrix_at(node.next_edge(1));
    if (!block) return;
    cut(node, 1, *block, [=, &node](const Tensor& grad) {
      const auto at = [&](size_t i) { return peek(node, saved[i]); };
      block->emit("batchrules::_head", {at(0), grad, at(3), at(6), at(7), at(1), at(2)},
                  {block->transposed});
    });
  }

  void matrix_times_vector(nodes::MvBackward0& node) {
    if (const auto block = matrix_at(node.next_edge(0))) {
      cut(node, 0, *block,
          [block, &node](const Tensor& grad) { block->emit_outer(grad, peek(node, node.vec_)); });
    }
  }

  void convolution(nodes::ConvolutionBackward0& node) {
    const auto block = filters_at(node.next_edge(1));
    if (!block) return;
    const Stack options{sizes_at(node.next_edge(1)), fixed(node.stride),
                        fixed(node.padding),         fixed(node.dilation),
                        fixed(node.output_padding),  node.transposed,
                        node.groups.expect_int(),    /*is_backward=*/false};
    if (node.input_.has_hooks()) note_recomputed(*block, node, 1);
    cut(node, 1, *block, [=, &node](const Tensor& grad) {
      block->emit_rows(options[0].toIntVector()[0], "batchrules::_convolution",
                       {grad, peek(node, node.input_)}, options);
    });
  }

  // The operators of layers/convolution.cpp take (x, weight, bias) and (grad, x, weight). They are
  // in the graph if the loss holds a derivative, or a vmap of its own. For the backward one, the
  // gradient of its first result stands where a convolution has its input.
  void fused_convolution(Node& node, Diverting& fused, bool is_backward) {
    const auto given = fused.options();
    const bool in_lanes = given.back().toBool();
    const size_t input = is_backward ? 2 : 1;
    const auto block = filters_at(node.next_edge(input), in_lanes);
    if (!block) return;
    const Dims sizes = sizes_at(node.next_edge(input));
    // The transposition and the output's padding come in the other order there.
    const Stack options{Dims(sizes.begin() + in_lanes, sizes.end()),
                        given[0],
                        given[1],
                        given[2],
                        given[4],
                        given[3],
                        given[5],
                        is_backward};
    auto* other = &fused.saved()[0];
    if (other->has_hooks()) note_recomputed(*block, node, 1 + in_lanes);
    cut(node, input, *block, [=, &node](const Tensor& grad) {
      Tensors factors{grad, peek(node, *other)};
      if (is_backward) std::swap(factors[0], factors[1]);
      if (in_lanes) {
        const SymInt lanes = count_lanes(factors);
        for (auto& factor : factors) factor = expand_lanes(factor, lanes).flatten(0, 1);
      }
      block->emit("batchrules::_convolution", factors, options);
    });
  }

  void embedding(nodes::EmbeddingBackward0& node) {
    auto block = filters_at(node.next_edge(0));
    if (!block) block = weight_at(node.next_edge(0));
    if (!block || block->transposed) return;
    cut(node, 0, *block, [block, &node](const Tensor& grad) {
      block->emit("batchrules::_lookup", {grad, peek(node, node.indices_), block->places},
                  {node.padding_idx.expect_int(), node.scale_grad_by_freq});
    });
  }

  void embedding_bag(nodes::EmbeddingBagBackward0& node, const NodePtr<>& owner) {
    const auto block = filters_at(node.next_edge(0));
    if (!block) return;
    cut(node, 0, *block, [block, &node, owner](const Tensor& grad) {
      block->emit("batchrules::_bags",
                  {grad, peek(node, node.indices_), peek(node, node.offsets_),
                   peek(node, node.per_sample_weights_), peek(node, node.result1_, owner),
                   peek(node, node.result2_, owner), peek(node, node.result3_, owner)},
                  {node.mode, node.padding_idx, node.scale_grad_by_freq});
    });
  }

  std::unordered_map<Node*, int64_t> leaves_, uses_;
  std::unordered_map<Node*, NodePtr<>> sinks_;
  std::unordered_set<Node*> factored_;
  std::vector<std::pair<Edge, Listener>> outlets_;  // Of the node at hand.
  autograd::edge_list cut_;  // They stay alive until the end, so that no address is used twice.
};

std::tuple<bool, Dims> factor(const Tensor& loss, at::TensorList parameters) {
  Rewiring rewiring(parameters);
  const bool mixed = loss.grad_fn() && rewiring.run(loss.grad_fn());
  return {mixed, rewiring.recomputed_tokens};
}

}  // namespace

// In front of the transforms, where the tensors still have this level's graph.
TORCH_LIBRARY_FRAGMENT(batchrules, library) {
  library.def("_factor(Tensor loss, Tensor[] parameters) -> (bool, int[])");
  library.impl("_factor", c10::DispatchKey::FuncTorchDynamicLayerFrontMode, factor);
}

}  // namespace batchrules
