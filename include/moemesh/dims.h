#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

namespace moemesh {

using Shape = std::vector<int64_t>;

/// A vector that allocates nothing for up to `Inline` items.
template <class T, size_t Inline>
class SmallVector {
 public:
  using value_type = T;
  using iterator = T*;
  using const_iterator = const T*;

  SmallVector() = default;
  SmallVector(std::initializer_list<T> items) : SmallVector(items.begin(), items.end()) {}
  SmallVector(const std::vector<T>& items) : SmallVector(items.begin(), items.end()) {}
  template <std::input_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }
  SmallVector(const SmallVector& other) : items_(other.items_), count_(other.count_) {
    if (other.spilled_) spill(other.begin(), count_);
  }
  SmallVector& operator=(const SmallVector& other) {
    if (this == &other) return *this;
    if (other.spilled_) spill(other.begin(), other.count_);
    if (!other.spilled_) spilled_.reset();
    items_ = other.items_;
    count_ = other.count_;
    return *this;
  }
  ~SmallVector() = default;
  operator std::vector<T>() const { return {begin(), end()}; }

  [[nodiscard]] size_t size() const { return count_; }
  [[nodiscard]] bool empty() const { return count_ == 0; }
  [[nodiscard]] const T* data() const { return begin(); }
  [[nodiscard]] T* data() { return begin(); }
  [[nodiscard]] const T* begin() const { return spilled_ ? spilled_.get() : items_.data(); }
  [[nodiscard]] T* begin() { return spilled_ ? spilled_.get() : items_.data(); }
  [[nodiscard]] const T* end() const { return begin() + count_; }
  [[nodiscard]] T* end() { return begin() + count_; }
  const T& operator[](size_t index) const { return begin()[index]; }
  T& operator[](size_t index) { return begin()[index]; }
  [[nodiscard]] const T& front() const { return *begin(); }
  [[nodiscard]] T& front() { return *begin(); }
  [[nodiscard]] const T& back() const { return end()[-1]; }
  [[nodiscard]] T& back() { return end()[-1]; }

  template <class Item = T>
  void push_back(Item&& item) {
    // The item may be one of these, so the old ones stay until it has been read.
    const auto old = count_ >= Inline ? spill(begin(), count_) : nullptr;
    begin()[count_++] = std::forward<Item>(item);
  }
  void insert_at(size_t index, T item) {
    push_back(std::move(item));
    std::rotate(begin() + index, end() - 1, end());
  }
  void erase_at(size_t index) {
    std::move(begin() + index + 1, end(), begin() + index);
    --count_;
  }

  friend bool operator==(const SmallVector& left, const SmallVector& right) {
    return std::equal(left.begin(), left.end(), right.begin(), right.end());
  }

 private:
  /// Copies items to the heap, with room for one more, and returns the heap's former ones.
  [[gnu::noinline]] std::unique_ptr<T[]> spill(const T* items, size_t count) {
    auto room = std::make_unique<T[]>(std::max(count + 1, Inline));
    std::copy_n(items, count, room.get());
    return std::exchange(spilled_, std::move(room));
  }

  std::array<T, Inline> items_{};
  size_t count_ = 0;
  std::unique_ptr<T[]> spilled_;  // all the items, once they have not fitted
};

/// Sizes or strides. They convert to and from a Shape, and compare with one.
using Dims = SmallVector<int64_t, 5>;

}  // namespace moemesh
