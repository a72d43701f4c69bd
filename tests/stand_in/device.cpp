// A device for machines without one. Its memory is the host's, and the CPU's kernels work on it in
// place. As with a GPU, it has a backward thread and a generator of its own, its tensors do not mix
// with the CPU's, and reading a value makes the host wait, which is counted.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;

const c10::Device kDevice(c10::kPrivateUse1, 0);
std::atomic<int64_t> waits = 0;

struct : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    c10::DataPtr data = c10::GetCPUAllocator()->allocate(size);
    data.unsafe_set_device(kDevice);
    return data;
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} allocator;

struct OneStream : c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1> {
  const c10::Stream only{c10::Stream::DEFAULT, kDevice};
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return only; }
  c10::Stream getDefaultStream(c10::Device) const override { return only; }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return only; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct Present : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

// The same elements, as a tensor of the other side. It keeps the original's memory alive.
Tensor across(const Tensor& tensor) {
  const bool to_host = !tensor.is_cpu();
  auto* owner = new c10::Storage(tensor.storage());
  c10::DataPtr data(
      owner->mutable_data(), owner, [](void* it) { delete static_cast<c10::Storage*>(it); },
      to_host ? c10::Device(c10::kCPU) : kDevice);
  c10::Storage storage({}, owner->nbytes(), std::move(data),
                       to_host ? c10::GetCPUAllocator() : &allocator, /*resizable=*/true);
  const c10::DispatchKeySet keys(to_host ? DispatchKey::CPU : DispatchKey::PrivateUse1);
  auto impl = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  impl->_set_conj(tensor.is_conj());
  impl->_set_neg(tensor.is_neg());
  return Tensor(std::move(impl));
}

IValue map_tensors(const IValue& value, c10::function_ref<Tensor(const Tensor&)> change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// The CPU's kernels draw from the CPU's generator, so the device's takes its place meanwhile.
void swap_generators() {
  static at::Generator own = at::detail::createCPUGenerator();
  at::Generator host = at::detail::getDefaultCPUGenerator();
  const Tensor state = host.get_state();
  host.set_state(own.get_state());
  own.set_state(state);
}

bool is_any(const std::string& name, std::initializer_list<const char*> starts) {
  return std::ranges::any_of(starts, [&](const char* each) { return name.starts_with(each); });
}

void on_the_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(schema.name().find("::") + 2);
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  // These kernels touch no element.
  if ((alias && !alias->isWrite()) || is_any(name, {"set_", "resize_", "is_set_to"})) {
    return op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  }
  waits += is_any(name, {"_local_scalar", "equal", "masked_select", "unique", "_unique"}) ||
           name == "nonzero";

  const auto given = torch::jit::pop(*stack, schema.arguments().size());
  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t i = 0; i < given.size(); ++i) {
    const auto& argument = schema.arguments()[i];
    stack->push_back(map_tensors(given[i], [&](const Tensor& each) {
      if (each.is_cpu()) {
        const bool is_index = argument.name() == "indices" && given[i].isList();
        TORCH_CHECK(each.dim() == 0 || is_index, name, " got tensors of two devices");
        waits += each.dim() > 0;
        return each;
      }
      const Tensor host = across(each);
      if (argument.alias_info()) written.emplace_back(each, host);
      return host;
    }));
    if (given[i].isDevice()) stack->back() = c10::Device(c10::kCPU);
  }

  const bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) swap_generators();
  const auto swap_back = c10::make_scope_exit([&] { draws ? swap_generators() : void(); });
  {
    // Modes, transforms and autograd have all had their turn.
    const c10::impl::ForceDispatchKeyGuard bare(
        c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset);
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  }

  for (const auto& [ours, host] : written) {  // The kernel may have resized them.
    auto* impl = ours.unsafeGetTensorImpl();
    if (ours.storage().data() != host.storage().data()) {
      impl->set_storage_keep_dtype(across(host).storage());
    }
    impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    *result = map_tensors(*result, [&](const Tensor& each) {
      if (each._is_zerotensor()) return across(each.new_zeros(each.sizes()));  // It has no memory.
      const auto same = [&](const auto& pair) { return pair.second.is_same(each); };
      const auto found = std::ranges::find_if(written, same);
      return found == written.end() ? across(each) : found->first;
    });
  }
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  waits += from.is_cpu() != to.is_cpu() && !non_blocking;
  const c10::impl::ForceDispatchKeyGuard bare(
      c10::DispatchKeySet(DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset);
  (to.is_cpu() ? to : across(to)).copy_(from.is_cpu() ? from : across(from));
  return to;
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  c10::SetAllocator(c10::kPrivateUse1, &allocator);
  c10::impl::DeviceGuardImplRegistrar(c10::kPrivateUse1, new OneStream);
  at::RegisterPrivateUse1HooksInterface(new Present);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", copy);
  // Their kernels for any device raise, or are slow.
  for (const char* name : {"convolution", "_convolution", "convolution_backward",
                           "native_group_norm", "add.Tensor", "mul.Tensor"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&on_the_host>());
  }
}

extern "C" int64_t stand_in_waits() { return waits; }
extern "C" void stand_in_swap_generators() { swap_generators(); }
