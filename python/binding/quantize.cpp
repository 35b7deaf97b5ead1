#include "moekit/quantize.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "bind.h"
#include "layer/weight_check.h"
#include "packed.h"
#include "quantized_weights.h"

namespace moekit::python {
namespace {

using namespace nb::literals;

Format quantized_format(std::string_view name) {
  const Format format = parse_format(name);
  if (!is_quantized(format)) fail("the format must be a quantised one, got {}", name);
  return format;
}

// The type and the shape of each tensor for one expert, or None, and then the block of a scale.
nb::tuple layout_of(std::string_view format, std::int64_t outputs, std::int64_t inputs,
                    std::int64_t group_size, bool zero_points) {
  const QuantizedTensors tensors =
      quantized_layout(parse_format(format), TensorView(nullptr, DType::fp32, {1, outputs, inputs}),
                       {.group_size = as_int("group_size", group_size), .zero_points = zero_points});
  nb::list layouts;
  for (const TensorLayout& tensor :
       {tensors.weight, tensors.scales, tensors.zero_points, tensors.global_scales}) {
    const std::vector shape(tensor.shape.begin(), tensor.shape.begin() + tensor.rank);
    layouts.append(tensor.given() ? nb::cast(std::pair(name_of(tensor.dtype), shape)) : nb::none());
  }
  return nb::make_tuple(layouts, std::pair(tensors.grid.rows, tensors.grid.columns));
}

// Checked quantised tensors in Packing::plain.
class PlainMatrices {
 public:
  PlainMatrices(std::string_view format, const std::array<int, kLayoutSize>& layout, const Array& values,
                const Array& scales, const Array& zero_points, const Array& global_scales)
      : values_(values),
        extras_{scales, zero_points, global_scales},
        arguments_("values", values),
        matrices_(arguments_, "each tensor of scales or zero points", quantized_format(format), layout,
                  arguments_.view("values", values), extras_) {
    check_matrices({"values", "", "scales", "zero_points", "global_scales"}, matrices_.format,
                   matrices_.projection,
                   {matrices_.projection.weight.shape[0], matrices_.outputs, matrices_.inputs});
  }

  void quantize_from(const Array& weight, std::uintptr_t stream, int threads) const {
    quantize(arguments_.device(), matrices_.format, arguments_.view("weight", weight), writable(),
             {.stream = as_pointer(stream), .threads = threads});
  }

  void unpack_from(const Array& packed, int threads) const {
    unpack(matrices_.format, arguments_.view("packed", packed), writable(), threads);
  }

  void dequantize_into(const Array& weight, std::uintptr_t stream, int threads) const {
    dequantize(arguments_.device(), matrices_.format, matrices_.projection, arguments_.view("weight", weight),
               {.stream = as_pointer(stream), .threads = threads});
  }

  void pack_into(const Array& packed, std::uintptr_t stream) const {
    pack(arguments_.device(), matrices_.format, matrices_.projection, matrices_.inputs,
         arguments_.view("packed", packed), {.stream = as_pointer(stream)});
  }

 private:
  // Python allocated them, for us to write.
  [[nodiscard]] QuantizedTensors writable() const {
    const auto open = [](const TensorView& view) {
      return MutableTensorView(const_cast<void*>(view.data), view);
    };
    const Projection& tensors = matrices_.projection;
    return {open(tensors.weight), open(tensors.scales), open(tensors.zero_points),
            open(tensors.global_scales), tensors.grid};
  }

  Array values_;
  std::array<Array, 3> extras_;
  Arguments arguments_;
  QuantizedMatrices matrices_;
};

// 0 if the GPU reads such matrices as they are.
std::int64_t gpu_packed_bytes(std::string_view name, std::int64_t outputs, std::int64_t inputs) {
  const Format format = parse_format(name);
  if (packing_for(Device::cuda(), format, outputs, inputs) == Packing::plain) return 0;
  return packed_bytes(Device::cuda(), format, outputs, inputs);
}

std::vector<std::string_view> input_format_names(std::string_view format) {
  std::vector<std::string_view> names;
  for (const InputFormat input : input_formats_for(quantized_format(format))) names.push_back(name_of(input));
  return names;
}

}  // namespace

void bind_quantize(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<PlainMatrices>(module, "PlainMatrices")
      .def(nb::init<std::string_view, const std::array<int, kLayoutSize>&, const Array&, const Array&,
                    const Array&, const Array&>(),
           "format"_a, "layout"_a, "values"_a, "scales"_a.none(), "zero_points"_a.none(),
           "global_scales"_a.none())
      .def("quantize_from", &PlainMatrices::quantize_from, unlocked)
      .def("dequantize_into", &PlainMatrices::dequantize_into, unlocked)
      .def("unpack_from", &PlainMatrices::unpack_from, unlocked)
      .def("pack_into", &PlainMatrices::pack_into, unlocked);
  module.def("quantized_layout", &layout_of);
  module.def("gpu_packed_bytes", &gpu_packed_bytes);
  module.def("input_formats", &input_format_names);
  module.attr("whole") = ScaleGrid::kWhole;
}

}  // namespace moekit::python
