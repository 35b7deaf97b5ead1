#include "torch_calls.h"

#include <algorithm>
#include <array>

#include "arguments.h"
#include "bind.h"

namespace moekit::python {
namespace {

using namespace nb::literals;

// Never released, since Python may be gone by the time that statics are destroyed.
struct Torch {
  nb::handle tensor_type;
  nb::handle parameter_type;
  nb::handle dtype_type;
  nb::handle uint8;
  // What Inductor's code allocates with. They skip the dispatcher, and the second takes the current GPU.
  nb::handle empty_on_cpu;
  nb::handle empty_on_gpu;
  // These four are None in a build of PyTorch without CUDA.
  nb::handle take_gpu_bytes;
  nb::handle return_gpu_bytes;
  nb::handle current_gpu;
  nb::handle current_stream;
  nb::handle thread_count;
  nb::handle is_grad_enabled;
  nb::handle is_autocast_enabled;
  std::array<nb::handle, 5> has_interceptor;
  nb::handle forward_ad;
  // Names, interned once.
  nb::handle current_level;
  nb::handle dtype;
  nb::handle is_neg;
  nb::handle requires_grad;
};

Torch torch;

bool is_true(nb::handle value) { return PyObject_IsTrue(value.ptr()) != 0; }

// -1 for a tensor that is elsewhere.
int gpu_of(const Array& array) {
  const bool on_gpu = array.tensor && array.tensor->device.device_type == nb::device::cuda::value;
  return on_gpu ? array.tensor->device.device_id : -1;
}

bool is_on_current_gpu(const Array& array) {
  return gpu_of(array) >= 0 && gpu_of(array) == nb::cast<int>(torch.current_gpu());
}

Array empty(const Array& like, std::int64_t rows, std::int64_t columns, nb::handle dtype) {
  const nb::tuple shape = nb::make_tuple(rows, columns);
  const int gpu = gpu_of(like);
  if (gpu >= 0 && !is_on_current_gpu(like))
    return nb::cast<Array>(like.owner.attr("new_empty")(shape, "dtype"_a = dtype));
  const nb::handle allocate = gpu < 0 ? torch.empty_on_cpu : torch.empty_on_gpu;
  return nb::cast<Array>(allocate(shape, nb::make_tuple(columns, 1), dtype));
}

bool is_scalar(nb::handle value) {
  PyObject* const object = value.ptr();
  return value.is_none() || PyBool_Check(object) || PyLong_CheckExact(object) ||
         PyUnicode_CheckExact(object) || PyFloat_CheckExact(object) || PyTuple_CheckExact(object) ||
         value.type().is(torch.dtype_type);
}

// Whether the dispatcher would only hand an operator's arguments to its kernel.
bool are_plain(const nb::tuple& arguments, bool for_autograd) {
  if (is_intercepted()) return false;
  const bool grad_enabled = for_autograd && is_grad_enabled();
  return std::all_of(arguments.begin(), arguments.end(), [&](nb::handle value) {
    Array array;
    return is_scalar(value) || load_plain(value, grad_enabled, array);
  });
}

}  // namespace

Array empty_matrix(const Array& like, std::int64_t rows, std::int64_t columns) {
  return empty(like, rows, columns, nb::getattr(like.owner, torch.dtype));
}

Workspace::Workspace(const Array& like, std::size_t bytes, void* current_stream) {
  if (is_on_current_gpu(like)) {
    owner_ = torch.take_gpu_bytes(bytes, reinterpret_cast<std::uintptr_t>(current_stream));
    data_ = as_pointer(nb::cast<std::uintptr_t>(owner_));
  } else {
    const Array array = empty(like, 1, static_cast<std::int64_t>(bytes), torch.uint8);
    owner_ = array.owner;
    data_ = Arguments("the workspace", array).view("the workspace", array).data;
  }
}

Workspace::~Workspace() {
  if (!PyLong_CheckExact(owner_.ptr())) return;
  const nb::object result =
      nb::steal(PyObject_CallFunctionObjArgs(torch.return_gpu_bytes.ptr(), owner_.ptr(), nullptr));
  if (!result.is_valid()) PyErr_WriteUnraisable(torch.return_gpu_bytes.ptr());
}

void make_columns_adjacent(Array& array) {
  const auto& tensor = array.tensor;
  if (tensor && tensor->ndim == 2 && tensor->strides[1] != 1)
    array = nb::cast<Array>(array.owner.attr("contiguous")());
}

void* current_stream(const Array& array) {
  return gpu_of(array) < 0 ? nullptr
                           : as_pointer(nb::cast<std::uintptr_t>(torch.current_stream(gpu_of(array))));
}

int thread_count() { return nb::cast<int>(torch.thread_count()); }

bool is_grad_enabled() { return is_true(torch.is_grad_enabled()); }

bool is_intercepted() {
  return std::ranges::any_of(torch.has_interceptor, [](nb::handle ask) { return is_true(ask()); });
}

bool casts_or_takes_tangents() {
  return is_true(torch.is_autocast_enabled()) ||
         nb::cast<int>(nb::getattr(torch.forward_ad, torch.current_level)) >= 0;
}

bool load_plain(nb::handle value, bool grad_enabled, Array& array) {
  if (!value.type().is(torch.tensor_type) && !value.type().is(torch.parameter_type)) return false;
  if (grad_enabled && is_true(nb::getattr(value, torch.requires_grad))) return false;
  // DLPack cannot describe a meta tensor.
  return array.load(value) && array.tensor && !is_true(value.attr(torch.is_neg)());
}

void bind_torch_calls(nb::module_& module) {
  const auto kept = [](nb::object object) { return object.release(); };
  const nb::module_ package = nb::module_::import_("torch");
  const nb::object native = package.attr("_C");
  const nb::object guards = native.attr("_dynamo").attr("guards");
  torch = {.tensor_type = kept(package.attr("Tensor")),
           .parameter_type = kept(package.attr("nn").attr("Parameter")),
           .dtype_type = kept(package.attr("dtype")),
           .uint8 = kept(package.attr("uint8")),
           .empty_on_cpu = kept(guards.attr("_empty_strided_cpu")),
           .empty_on_gpu = kept(guards.attr("_empty_strided_cuda")),
           .take_gpu_bytes = kept(nb::getattr(native, "_cuda_cudaCachingAllocator_raw_alloc", nb::none())),
           .return_gpu_bytes = kept(nb::getattr(native, "_cuda_cudaCachingAllocator_raw_delete", nb::none())),
           .current_gpu = kept(nb::getattr(native, "_cuda_getDevice", nb::none())),
           .current_stream = kept(nb::getattr(native, "_cuda_getCurrentRawStream", nb::none())),
           .thread_count = kept(package.attr("get_num_threads")),
           .is_grad_enabled = kept(package.attr("is_grad_enabled")),
           .is_autocast_enabled = kept(native.attr("_is_any_autocast_enabled")),
           .has_interceptor = {kept(native.attr("_len_torch_dispatch_stack")),
                               kept(native.attr("_is_torch_function_mode_enabled")),
                               kept(native.attr("_are_functorch_transforms_active")),
                               kept(native.attr("_is_tracing")),
                               kept(native.attr("_autograd").attr("_profiler_enabled"))},
           .forward_ad = kept(nb::module_::import_("torch.autograd.forward_ad")),
           .current_level = PyUnicode_InternFromString("_current_level"),
           .dtype = PyUnicode_InternFromString("dtype"),
           .is_neg = PyUnicode_InternFromString("is_neg"),
           .requires_grad = PyUnicode_InternFromString("requires_grad")};
  module.def("are_plain", &are_plain);
}

}  // namespace moekit::python
