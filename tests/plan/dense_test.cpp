#include "plan/dense.h"

#include "layer/reference.h"
#include "support/device_test.h"
#include "support/faults.h"

namespace moekit::test {
namespace {

struct Types {
  DType x;
  DType weight;
  DType y;
};

class Dense : public DeviceTest {
 protected:
  // With `extras`, the weight is stored transposed, there is a bias, and y is also the addend.
  static void check_linear(Types types, std::int64_t tokens, std::int64_t outputs, std::int64_t inputs,
                           bool extras) {
    SCOPED_TRACE(testing::Message() << name_of(types.x) << " [" << tokens << ", " << inputs << "] by "
                                    << name_of(types.weight) << " to " << name_of(types.y) << " [" << outputs
                                    << "], extras " << extras);
    const Tensor x = Tensor::normal(device(), types.x, {tokens, inputs}, 1);
    const Tensor stored = Tensor::normal(device(), types.weight,
                                         {extras ? inputs : outputs, extras ? outputs : inputs}, 2, 0.1F);
    const Tensor bias = extras ? Tensor::normal(device(), types.weight, {outputs}, 3) : Tensor();
    Tensor y(device(), types.y, {tokens, outputs}, Spacing::padded);
    if (extras) y.assign(Tensor::normal(Device::cpu(), types.y, {tokens, outputs}, 4).values());
    const TensorView weight = extras ? stored.view.transposed(0, 1) : stored.view;

    const Tensor host = stored.copy_on(Device::cpu());
    const TensorView one_expert(host.view.data, types.weight, {1, outputs, inputs},
                                {0, weight.strides[0], weight.strides[1]});
    Expected expected{reference::sample_tokens(tokens, 1 << 30, 0),
                      reference::project({one_expert}, x.values())};
    const std::vector<double> offsets = bias.values();
    const std::vector<double> addend = y.values();
    for (std::size_t index = 0; extras && index < addend.size(); ++index) {
      expected.rows[index] += offsets[index % outputs] + addend[index];
    }
    linear(device(), {x.view, weight, bias.view, extras ? y.view : MutableTensorView(), y.view}, {});
    const LayerSpec in_type_of_y(
        {.experts = 1, .top_k = 1, .hidden = 1, .inter = 1, .format = format_of(types.y)});
    EXPECT_EQ(fault_in_output(y, expected, reference::error_limit(in_type_of_y)), "");
  }

  static void check_every_type(std::int64_t tokens, std::int64_t outputs, std::int64_t inputs) {
    using enum DType;
    for (const Types types : {Types{bf16, bf16, fp32}, Types{bf16, bf16, bf16}, Types{fp16, fp16, fp16},
                              Types{bf16, fp32, fp32}, Types{fp32, bf16, fp32}}) {
      for (const bool extras : {false, true}) check_linear(types, tokens, outputs, inputs, extras);
    }
  }
};

TEST_P(Dense, SmallProducts) {
  check_every_type(1, 40, 520);
  check_every_type(7, 33, 17);
  check_every_type(70, 136, 72);
}

TEST_P(Dense, ProductsOfSeveralTiles) {
  check_every_type(300, 264, 136);
  check_every_type(500, 135, 33);
}

MOEKIT_TEST_ON_EVERY_DEVICE(Dense);

}  // namespace
}  // namespace moekit::test
