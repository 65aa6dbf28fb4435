// Ranks that are led. Rank 0 alone runs a program. Each of its calls goes to the others as an
// order, all ranks run the order's task on their own pieces, and the answers come back to rank 0.
//
// An order and its answer are one header each way, with a payload behind it. So a call takes one
// round trip, and an error on any rank leaves all in step. Within a task the ranks do not meet.
#pragma once

#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "dist/world.h"
#include "moemesh/dist_tensor.h"

namespace moemesh::dist {

template <class Value>
concept SentAsBytes =
    std::is_trivially_copyable_v<Value> && !std::is_pointer_v<Value> && !std::is_array_v<Value>;

/// An order as a task reads it, in the sequence in which it was written.
class Instructions {
 public:
  Instructions(Tensor bytes, Residents& residents);

  template <SentAsBytes Value>
  Instructions& operator>>(Value& value) {
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return *this;
  }
  Instructions& operator>>(std::string_view& text);
  Instructions& operator>>(Dims& dims);
  Instructions& operator>>(Tensor& tensor);
  template <class Value>
  Value read() {
    Value value{};
    *this >> value;
    return value;
  }
  std::span<const std::byte> take(int64_t count);

  [[nodiscard]] Residents& residents() const { return residents_; }

 private:
  Tensor bytes_;
  int64_t taken_ = 0;
  Residents& residents_;
};

/// Returns this rank's answer: nothing, a contiguous array, or a DistTensor.
using Task = Tensor (*)(Instructions&);

struct RegisterTask {
  RegisterTask(std::string_view name, Task task);
};

/// One order of rank 0, which has the other ranks to itself while the order lives.
class Order {
 public:
  /// `task` is a literal, and the name of a registered one.
  explicit Order(std::string_view task);

  template <SentAsBytes Value>
  Order& operator<<(const Value& value) {
    std::memcpy(append(sizeof value).data(), &value, sizeof value);
    return *this;
  }
  Order& operator<<(std::string_view text);
  Order& operator<<(const Dims& dims);
  /// Of a resident, or a view of bytes that are kept, only the name is sent.
  Order& operator<<(const Tensor& tensor);
  /// Room for the caller's own bytes, until more is written.
  std::span<std::byte> append(int64_t count);

  [[nodiscard]] Residents& residents() const { return world_.residents_; }

  /// The bytes of each rank's answer. If the task throws on any, so does this.
  std::vector<Tensor> run();
  Tensor run_on(int rank);
  /// For a task that returns a DistTensor. Its whole value goes into `out`.
  void run_into(const Tensor& out);

  /// What a rank other than 0 does, until rank 0 exits.
  static void follow();

 private:
  std::vector<Tensor> exchange(int first, int end);
  void transfer(Channel channel, const std::vector<Message>& sends,
                const std::vector<Message>& receives);

  std::string_view task_;
  World& world_;
  World::Turn turn_;
  std::shared_ptr<std::vector<std::byte>> bytes_ = std::make_shared<std::vector<std::byte>>();
};

/// `piece` as this rank's part of a tensor that all ranks know by `number`.
void make_resident(Residents& residents, uint64_t number, const Tensor& piece,
                   const ProcessMesh& mesh, const Placements& placements, const Dims& shape);

}  // namespace moemesh::dist
