// Times the vendor's grouped matmul on an FFN's two products, with the ids that moe_aclnn_check
// gives our FFN. That leaves out sorting the tokens and the activation, which our FFN includes.
// It is a program of its own because a toolkit may lack the vendor's operators.
#include <algorithm>

#include "aclnn/handles.h"
#include "aclnn/samples.h"
#include "aclnn/timing.h"
#include "aclnnop/aclnn_grouped_matmul_v4.h"
#include "host/device_arrays.h"
#include "host/program.h"
#include "host/reference.h"

namespace moe_ascend {
namespace {

constexpr const char* kVendorUsage =
    "usage: moe_vendor_matmul [SHAPE...] [--card N] [--dtype f16|bf16|int8] [--repeats N]\n"
    "SHAPE is small, base, qwen3-30b or T,H,I,E,K; the default is small and base.\n";

// A list of one tensor, which it owns, or null.
std::unique_ptr<aclTensorList, decltype(&aclDestroyTensorList)> list_of(const Array& array) {
  if (!array.defined()) return {nullptr, aclDestroyTensorList};
  auto owner = tensor_handle(array);
  const aclTensor* tensor = owner.get();
  aclTensorList* list = aclCreateTensorList(&tensor, 1);
  if (list == nullptr) throw std::runtime_error("aclCreateTensorList failed");
  [[maybe_unused]] const aclTensor* now_the_lists = owner.release();
  return {list, aclDestroyTensorList};
}

// y = x w for each expert's rows, with w as [E, depth, columns] in the format ND. int8 has a scale
// for each row and each column, as in W8A8.
class GroupedProduct {
 public:
  // `ends` has the row after each expert's last.
  GroupedProduct(AclDevice& device, Type type, const Shape& ends, int64_t depth, int64_t columns)
      : device_(device), arrays_(device) {
    const bool is_int8 = type == Type::kInt8;
    const auto experts = static_cast<int64_t>(ends.size());
    const int64_t rows = ends.back();
    const Samples x(type, rows * depth, is_int8 ? 127 : 1, 1);
    // Each expert's matrix starts one value further into these.
    const Samples w(type, depth * columns + experts, is_int8 ? 127 : 1, 2);
    const Samples of_rows(Type::kFloat32, rows, 0.002f, 3, 0.01f);
    const Samples of_columns(Type::kBfloat16, experts * columns, 0.002f, 4, 0.01f);
    x_ = arrays_.make_array(type, {rows, depth}, x.bytes.data());
    w_ = arrays_.make_array(type, {experts, depth, columns});
    ends_ = arrays_.make_array(Type::kInt64, {experts}, ends.data());
    y_ = arrays_.make_array(is_int8 ? Type::kBfloat16 : type, {rows, columns});
    if (is_int8) {
      row_scales_ = arrays_.make_array(Type::kFloat32, {rows}, of_rows.bytes.data());
      column_scales_ =
          arrays_.make_array(Type::kBfloat16, {experts, columns}, of_columns.bytes.data());
    }
    const size_t each = w_.bytes() / ends.size();
    for (size_t expert = 0; expert < ends.size(); ++expert) {
      device.upload(static_cast<uint8_t*>(w_.data) + expert * each,
                    &w.bytes[expert * size_of(type)], each, nullptr);
    }
    for (int64_t at = 0; at < rows * columns; at += kCheckedStep) {
      const int64_t row = at / columns, column = at % columns;
      const int64_t expert = std::upper_bound(ends.begin(), ends.end(), row) - ends.begin();
      const double scale =
          is_int8 ? of_rows.values[row] * of_columns.values[expert * columns + column] : 1;
      expect_sum(expected_, depth, y_.type, [&](int64_t d) {
        return scale * x.values[row * depth + d] * w.values[expert + d * columns + column];
      });
    }
  }

  void launch() const {
    constexpr int64_t kOneOutput = 3, kGroupsOfRows = 0, kListOfEnds = 0;
    const auto x = list_of(x_), w = list_of(w_), y = list_of(y_);
    const auto row_scales = list_of(row_scales_), column_scales = list_of(column_scales_);
    const auto ends = tensor_handle(ends_);
    const auto prepare = [&](uint64_t* bytes, aclOpExecutor** executor) {
      return aclnnGroupedMatmulV4GetWorkspaceSize(
          x.get(), w.get(), nullptr, column_scales.get(), nullptr, nullptr, nullptr,
          row_scales.get(), ends.get(), nullptr, nullptr, nullptr, kOneOutput, kGroupsOfRows,
          kListOfEnds, GMM_ACT_TYPE_NONE, y.get(), nullptr, nullptr, bytes, executor);
    };
    device_.launch_aclnn("aclnnGroupedMatmulV4", prepare, aclnnGroupedMatmulV4, nullptr, {});
  }

  // A time is worth nothing if we have called the operator wrongly.
  bool print_check(const char* name) const {
    const std::vector<double> all = arrays_.values_of(y_);
    std::vector<double> checked;
    for (size_t at = 0; at < all.size(); at += kCheckedStep) checked.push_back(all[at]);
    return print_accuracy(name, checked, expected_);
  }

 private:
  static constexpr int64_t kCheckedStep = 37;  // a prime, so that the columns vary

  AclDevice& device_;
  DeviceArrays arrays_;
  Array x_, w_, row_scales_, column_scales_, ends_, y_;
  Expected expected_{};
};

bool time_on_card(const std::string& shape, const Flags& flags) {
  const int repeats = parse_count(flags, "--repeats", 1);
  const Dimensions size = parse_dimensions(shape);
  const Type type = parse_type(flags.at("--dtype"));
  Shape ends(static_cast<size_t>(size.experts));
  int64_t touched = 0;
  for (const int32_t id : random_ids(size)) touched += ends[static_cast<size_t>(id)]++ == 0 ? 1 : 0;
  std::partial_sum(ends.begin(), ends.end(), ends.begin());

  AclDevice device(parse_count(flags, "--card", 0));
  std::printf("== the vendor's two products of %s, %s\n", shape.c_str(), name_of(type));
  const GroupedProduct first(device, type, ends, size.hidden, 2 * size.width);
  const GroupedProduct second(device, type, ends, size.width, size.hidden);
  const auto launch = [&] {
    first.launch();
    second.launch();
  };
  launch();
  bool passed = first.print_check("gate, up");
  passed &= second.print_check("down");
  print_times(device, repeats, launch,
              touched * 3 * size.width * size.hidden * static_cast<int64_t>(size_of(type)));
  return passed;
}

}  // namespace
}  // namespace moe_ascend

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // a crash or a hang must not take the output with it
  return moe_ascend::run_program(
      {argv + 1, argv + argc}, moe_ascend::kVendorUsage, {"small", "base"},
      {{"--card", "0"}, {"--dtype", "f16"}, {"--repeats", "20"}}, moe_ascend::time_on_card);
}
