#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <vector>

#include "moemesh/export.h"

namespace moemesh {

using Shape = std::vector<int64_t>;

/// A vector that allocates nothing for up to `Inline` items.
template <class T, size_t Inline>
class SmallVector {
 public:
  SmallVector() = default;
  SmallVector(std::initializer_list<T> items) : SmallVector(items.begin(), items.end()) {}
  SmallVector(const std::vector<T>& items) : SmallVector(items.begin(), items.end()) {}
  template <std::input_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    for (; first != last; ++first) push_back(*first);
  }
  operator std::vector<T>() const { return {begin(), end()}; }

  [[nodiscard]] size_t size() const { return spilled_.empty() ? count_ : spilled_.size(); }
  [[nodiscard]] bool empty() const { return size() == 0; }
  [[nodiscard]] const T* begin() const { return spilled_.empty() ? items_.data() : &spilled_[0]; }
  [[nodiscard]] T* begin() { return spilled_.empty() ? items_.data() : &spilled_[0]; }
  [[nodiscard]] const T* end() const { return begin() + size(); }
  [[nodiscard]] T* end() { return begin() + size(); }
  const T& operator[](size_t index) const { return begin()[index]; }
  T& operator[](size_t index) { return begin()[index]; }
  [[nodiscard]] const T& back() const { return end()[-1]; }
  [[nodiscard]] T& back() { return end()[-1]; }

  void push_back(T item) {
    if (spilled_.empty() && count_ < Inline) {
      items_[count_++] = std::move(item);
      return;
    }
    if (spilled_.empty()) spilled_.assign(items_.begin(), items_.end());
    count_ = 0;
    spilled_.push_back(std::move(item));
  }
  void insert_at(size_t index, T item) {
    push_back(std::move(item));
    std::rotate(begin() + index, end() - 1, end());
  }
  void erase_at(size_t index) {
    std::move(begin() + index + 1, end(), begin() + index);
    if (spilled_.empty()) {
      --count_;
    } else {
      spilled_.pop_back();
    }
  }

  friend bool operator==(const SmallVector& left, const SmallVector& right) {
    return std::equal(left.begin(), left.end(), right.begin(), right.end());
  }

 private:
  std::array<T, Inline> items_{};
  size_t count_ = 0;
  std::vector<T> spilled_;  // all the items, once they do not fit
};

/// Sizes or strides. They convert to and from a Shape.
using Dims = SmallVector<int64_t, 5>;

namespace detail {

/// Dims that can be lent as a Shape, which is made when it is first asked for.
class MOEMESH_API LendableDims : public Dims {
 public:
  LendableDims() = default;
  LendableDims(const LendableDims& other) : Dims(other) {}
  LendableDims& operator=(const LendableDims& other) { return *this = Dims(other); }
  LendableDims& operator=(const Dims& dims) {
    Dims::operator=(dims);
    if (Shape* lent = lent_.load(std::memory_order_relaxed)) lent->assign(begin(), end());
    return *this;
  }
  ~LendableDims() { delete lent_.load(std::memory_order_relaxed); }

  [[nodiscard]] const Shape& lend() const;

 private:
  mutable std::atomic<Shape*> lent_{nullptr};
};

}  // namespace detail
}  // namespace moemesh
