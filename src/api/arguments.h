// An op's arguments in one form for all ops: its tensors in order, and the rest as words.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "core/kernel_types.h"

namespace moemesh::api {

struct Arguments {
  /// The inputs, with those inside option structs, and then one for each output.
  std::span<const Tensor* const> tensors;
  std::span<const int64_t> attributes;
};

template <class Value>
concept OptionStruct = requires(Value& options) {
  for_each_field(options, [](auto&) {});
};

/// Takes arguments as a C++ function has them. Their tensors must outlive it.
class ArgumentWriter {
 public:
  template <class... Values>
  explicit ArgumentWriter(const Values&... values) {
    (write(values), ...);
  }

  operator Arguments() const { return {tensors_, attributes_}; }

 private:
  void write(const Tensor& tensor) { tensors_.push_back(&tensor); }
  void write(float value) { attributes_.push_back(std::bit_cast<uint32_t>(value)); }
  void write(std::optional<float> value) {
    write(value.has_value());
    write(value.value_or(0));
  }
  void write(const std::vector<int64_t>& values) {
    write(values.size());
    for (const int64_t value : values) write(value);
  }
  template <class Value>
  void write(const Value& value) {
    if constexpr (OptionStruct<Value>) {
      for_each_field(value, [this](const auto& field) { this->write(field); });
    } else {
      attributes_.push_back(static_cast<int64_t>(value));
    }
  }

  SmallVector<const Tensor*, 18> tensors_;
  SmallVector<int64_t, 10> attributes_;
};

/// Gives them back, in the same order.
class ArgumentReader {
 public:
  explicit ArgumentReader(Arguments arguments)
      : tensor_(arguments.tensors.data()), attribute_(arguments.attributes.data()) {}

  const Tensor& tensor() { return **tensor_++; }
  template <class Value>
  Value value() {
    Value result{};
    read(result);
    return result;
  }

 private:
  void read(Tensor& result) { result = tensor(); }
  void read(float& result) { result = std::bit_cast<float>(value<uint32_t>()); }
  void read(std::optional<float>& result) {
    const bool is_given = value<bool>();
    result = value<float>();
    if (!is_given) result.reset();
  }
  void read(std::vector<int64_t>& results) {
    results.resize(value<size_t>());
    for (int64_t& result : results) read(result);
  }
  template <class Value>
  void read(Value& result) {
    if constexpr (OptionStruct<Value>) {
      for_each_field(result, [this](auto& field) { this->read(field); });
    } else {
      result = static_cast<Value>(*attribute_++);
    }
  }

  const Tensor* const* tensor_;
  const int64_t* attribute_;
};

/// Arguments whose tensors lie side by side.
class ArgumentList {
 public:
  ArgumentList(std::span<const Tensor> tensors, std::span<const int64_t> attributes)
      : attributes_(attributes) {
    for (const Tensor& tensor : tensors) pointers_.push_back(&tensor);
  }

  operator Arguments() const { return {pointers_, attributes_}; }

 private:
  SmallVector<const Tensor*, 18> pointers_;
  std::span<const int64_t> attributes_;
};

}  // namespace moemesh::api
