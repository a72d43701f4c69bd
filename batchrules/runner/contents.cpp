// Exchanges the C++ tensors of two Python objects. PyTorch's own function refuses if either is
// weakly referenced, as every operand is by a profiler that records shapes.
#include <ATen/core/Tensor.h>

// `header` is the size of a bare Python object, after which the tensor lies. The caller holds the
// GIL.
extern "C" C10_EXPORT void batchrules_swap(PyObject* a, PyObject* b, size_t header) {
  const auto inside = [&](PyObject* object) -> at::Tensor& {
    return *reinterpret_cast<at::Tensor*>(reinterpret_cast<char*>(object) + header);
  };
  // A tensor with several owners holds a reference to its object. With these, both do.
  const at::Tensor owners[] = {inside(a), inside(b)};
  std::swap(inside(a), inside(b));
  for (PyObject* object : {a, b}) {
    inside(object).unsafeGetTensorImpl()->pyobj_slot()->store_pyobj(object);
  }
}
