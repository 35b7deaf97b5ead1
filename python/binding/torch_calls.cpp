#include "torch_calls.h"

#include <algorithm>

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
  // What Inductor's code allocates with. It skips the dispatcher, and takes the current GPU.
  nb::handle empty_on_gpu;
  // These two are None in a build of PyTorch without CUDA.
  nb::handle current_gpu;
  nb::handle current_stream;
  // Names, interned once.
  nb::handle dtype;
  nb::handle is_meta;
  nb::handle is_neg;
  nb::handle requires_grad;
};

Torch torch;

// -1 for a tensor that is elsewhere.
int gpu_of(const Array& array) {
  const bool on_gpu = array.tensor && array.tensor->device.device_type == nb::device::cuda::value;
  return on_gpu ? array.tensor->device.device_id : -1;
}

Array empty(const Array& like, std::int64_t rows, std::int64_t columns, nb::handle dtype) {
  const nb::tuple shape = nb::make_tuple(rows, columns);
  const bool on_current_gpu = gpu_of(like) >= 0 && gpu_of(like) == nb::cast<int>(torch.current_gpu());
  return nb::cast<Array>(on_current_gpu ? torch.empty_on_gpu(shape, nb::make_tuple(columns, 1), dtype)
                                        : like.owner.attr("new_empty")(shape, "dtype"_a = dtype));
}

bool is_scalar(nb::handle value) {
  PyObject* const object = value.ptr();
  return value.is_none() || PyBool_Check(object) || PyLong_CheckExact(object) ||
         PyUnicode_CheckExact(object) || PyFloat_CheckExact(object) || PyTuple_CheckExact(object) ||
         value.type().is(torch.dtype_type);
}

// Whether a kernel can take an operator's arguments as they are, with nothing for autograd to record.
bool are_plain(const nb::tuple& arguments, bool grad_enabled) {
  return std::all_of(arguments.begin(), arguments.end(), [&](nb::handle value) {
    if (is_scalar(value)) return true;
    if (!value.type().is(torch.tensor_type) && !value.type().is(torch.parameter_type)) return false;
    if (grad_enabled && nb::cast<bool>(value.attr(torch.requires_grad))) return false;
    return !nb::cast<bool>(value.attr(torch.is_meta)) && !nb::cast<bool>(value.attr(torch.is_neg)());
  });
}

}  // namespace

Array empty_matrix(const Array& like, std::int64_t rows, std::int64_t columns) {
  return empty(like, rows, columns, nb::getattr(like.owner, torch.dtype));
}

Array empty_bytes(const Array& like, std::size_t bytes) {
  return empty(like, 1, static_cast<std::int64_t>(bytes), torch.uint8);
}

Array with_adjacent_columns(const Array& array) {
  const auto& tensor = array.tensor;
  if (!tensor || tensor->ndim != 2 || tensor->strides[1] == 1) return array;
  return nb::cast<Array>(array.owner.attr("contiguous")());
}

void* current_stream(const Array& array) {
  return gpu_of(array) < 0 ? nullptr
                           : as_pointer(nb::cast<std::uintptr_t>(torch.current_stream(gpu_of(array))));
}

void bind_torch_calls(nb::module_& module) {
  const auto kept = [](nb::object object) { return object.release(); };
  const nb::module_ package = nb::module_::import_("torch");
  const nb::object native = package.attr("_C");
  torch = {.tensor_type = kept(package.attr("Tensor")),
           .parameter_type = kept(package.attr("nn").attr("Parameter")),
           .dtype_type = kept(package.attr("dtype")),
           .uint8 = kept(package.attr("uint8")),
           .empty_on_gpu = kept(native.attr("_dynamo").attr("guards").attr("_empty_strided_cuda")),
           .current_gpu = kept(nb::getattr(native, "_cuda_getDevice", nb::none())),
           .current_stream = kept(nb::getattr(native, "_cuda_getCurrentRawStream", nb::none())),
           .dtype = PyUnicode_InternFromString("dtype"),
           .is_meta = PyUnicode_InternFromString("is_meta"),
           .is_neg = PyUnicode_InternFromString("is_neg"),
           .requires_grad = PyUnicode_InternFromString("requires_grad")};
  module.def("are_plain", &are_plain);
}

}  // namespace moekit::python
