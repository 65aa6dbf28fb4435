// Ascend C's tensors, buffers, queues and copies.
#pragma once

#include "sim/language.h"

namespace AscendC {

enum class TPosition : uint8_t { GM, VECIN, VECOUT, VECCALC };
enum class CacheMode : uint8_t { CACHE_MODE_DISABLE };
enum class CacheLine : uint8_t { ENTIRE_DATA_CACHE };
enum class DcciDst : uint8_t { CACHELINE_OUT };

// There is no SetValue: scalar stores from two cores to one cache line destroy each other.
template <typename T>
class GlobalTensor {
 public:
  void SetGlobalBuffer(T* address) { at_ = ascend_sim::locate(address); }
  void SetL2CacheHint(CacheMode /*mode*/) {}  // L2 is not modelled

  GlobalTensor operator[](uint64_t offset) const {
    GlobalTensor view = *this;
    view.at_.offset += offset * sizeof(T);
    return view;
  }

  T GetValue(uint64_t offset, ASCEND_SIM_SITE) const {
    T value{};
    ascend_sim::read_scalar(&value, (*this)[offset].at_, sizeof value, site);
    return value;
  }

  ascend_sim::Global at() const { return at_; }

 private:
  ascend_sim::Global at_;
};

template <typename T>
class LocalTensor {
 public:
  LocalTensor() = default;
  explicit LocalTensor(const ascend_sim::Local& at) : at_(at) { at_.type = ascend_sim::kTypeOf<T>; }

  LocalTensor operator[](uint32_t offset) const {
    LocalTensor view = *this;
    view.at_.offset += offset * sizeof(T);
    return view;
  }

  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return LocalTensor<U>(at_);
  }

  T GetValue(uint32_t index, ASCEND_SIM_SITE) const {
    T value{};
    ascend_sim::read_scalar(&value, (*this)[index].at_, site);
    return value;
  }

  void SetValue(uint32_t index, T value, ASCEND_SIM_SITE) const {
    ascend_sim::write_scalar((*this)[index].at_, &value, site);
  }

  const ascend_sim::Local& at() const { return at_; }

 private:
  ascend_sim::Local at_;
};

template <TPosition position>
class TBuf {
  static_assert(position == TPosition::VECCALC);

 public:
  template <typename T>
  LocalTensor<T> Get(ASCEND_SIM_SITE) const {
    return LocalTensor<T>(ascend_sim::get_buffer(id_, ascend_sim::kTypeOf<T>, site));
  }

 private:
  friend class TPipe;
  int id_ = -1;
};

// VECIN to VECOUT is a queue of pure copies; with GM or VECCALC it feeds or drains the vector unit.
template <TPosition from, TPosition to, int32_t depth>
class TQueBind {
 public:
  template <typename T>
  LocalTensor<T> AllocTensor(ASCEND_SIM_SITE) {
    return LocalTensor<T>(ascend_sim::alloc_tensor(id_, ascend_sim::kTypeOf<T>, site));
  }

  template <typename T>
  void EnQue(const LocalTensor<T>& tensor, ASCEND_SIM_SITE) {
    ascend_sim::enqueue(id_, tensor.at(), site);
  }

  template <typename T>
  LocalTensor<T> DeQue(ASCEND_SIM_SITE) {
    return LocalTensor<T>(ascend_sim::dequeue(id_, ascend_sim::kTypeOf<T>, site));
  }

  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor, ASCEND_SIM_SITE) {
    ascend_sim::free_tensor(id_, tensor.at(), site);
  }

 private:
  friend class TPipe;
  static constexpr ascend_sim::Event kFilled{from == TPosition::VECOUT ? PIPE_V : PIPE_MTE2,
                                             to == TPosition::VECIN ? PIPE_V : PIPE_MTE3};
  int id_ = -1;
};

template <TPosition position, int32_t depth>
class TQue : public TQueBind<position == TPosition::VECIN ? TPosition::GM : position,
                             position == TPosition::VECIN ? position : TPosition::GM, depth> {
  static_assert(position == TPosition::VECIN || position == TPosition::VECOUT);
};

class TPipe {
 public:
  explicit TPipe(ASCEND_SIM_SITE) {
    ascend_sim::open_pipe(site);
    current() = this;
  }
  TPipe(const TPipe&) = delete;
  TPipe& operator=(const TPipe&) = delete;
  ~TPipe() {
    ascend_sim::close_pipe();
    current() = nullptr;
  }

  template <TPosition position>
  void InitBuffer(TBuf<position>& buffer, uint32_t bytes, ASCEND_SIM_SITE) {
    buffer.id_ = ascend_sim::make_buffer(bytes, site);
  }

  template <TPosition from, TPosition to, int32_t depth>
  void InitBuffer(TQueBind<from, to, depth>& queue, uint8_t count, uint32_t bytes,
                  ASCEND_SIM_SITE) {
    queue.id_ =
        ascend_sim::make_queue(TQueBind<from, to, depth>::kFilled, depth, count, bytes, site);
  }

  void Reset(ASCEND_SIM_SITE) { ascend_sim::reset_pipe(site); }

  int32_t FetchEventID(HardEvent event, ASCEND_SIM_SITE) {
    return ascend_sim::free_event_id(pipes_of(event), site);
  }

  static TPipe*& current() {
    thread_local TPipe* pipe = nullptr;
    return pipe;
  }
};

struct DataCopyExtParams {
  DataCopyExtParams(uint16_t count, uint32_t length, uint32_t source_gap, uint32_t target_gap,
                    uint32_t /*reserved*/)
      : blockCount(count), blockLen(length), srcStride(source_gap), dstStride(target_gap) {}
  uint16_t blockCount;
  uint32_t blockLen;
  uint32_t srcStride;
  uint32_t dstStride;
};

// Only the default, which leaves the rest of a row's last block undefined.
template <typename T>
struct DataCopyPadExtParams {};

template <typename T>
void DataCopyPad(const LocalTensor<T>& target, const GlobalTensor<T>& source,
                 const DataCopyExtParams& p, const DataCopyPadExtParams<T>& /*padding*/,
                 ASCEND_SIM_SITE) {
  ascend_sim::copy_in(target.at(), source.at(),
                      {p.blockCount, p.blockLen, p.srcStride, p.dstStride}, site);
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& target, const LocalTensor<T>& source,
                 const DataCopyExtParams& p, ASCEND_SIM_SITE) {
  ascend_sim::copy_out(target.at(), source.at(),
                       {p.blockCount, p.blockLen, p.dstStride, p.srcStride}, site);
}

template <typename T, CacheLine lines, DcciDst target>
void DataCacheCleanAndInvalid(const GlobalTensor<T>& /*any*/, ASCEND_SIM_SITE) {
  ascend_sim::invalidate_scalar_cache(site);
}

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() { return AscendC::TPipe::current(); }
