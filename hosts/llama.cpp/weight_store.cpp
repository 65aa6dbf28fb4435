#include "weight_store.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "buffers.h"
#include "moemesh/gguf_names.h"
#include "ranks.h"
#include "settings.h"

namespace moemesh::llama {
namespace {

/// Float32 tensors are norms, biases and routers, and thin ones would be mostly padding.
bool gains_by_packing(const Tensor& tensor) {
  return tensor.type != ggml::kFloat32 &&
         std::min(tensor.ne[0], tensor.ne[1]) >= Weights::kRowsPerPanel / 2;
}

bool may_be_held(const Tensor& tensor) {
  const bool is_wanted = has_slices() || (packing() != Packing::Off && gains_by_packing(tensor));
  return is_wanted && tensor.data != nullptr && tensor.count() > 0 && is_model_weight(tensor) &&
         ggml::is_contiguous(&tensor) && can_watch(tensor.buffer);
}

bool may_be_packed(const Tensor& tensor) { return can_be_weights(tensor) && may_be_held(tensor); }

std::unique_ptr<Packed> spread(const Tensor& weights, int64_t layout, bool is_locked,
                               bool releases) {
  moemesh_memory_options options = moemesh_memory_options_default();
  options.role = gguf::Name::read(weights.name.data()).role();
  options.plan = plan_name();
  options.layout = gains_by_packing(weights) ? layout : -1;
  options.locked = is_locked ? 1 : 0;
  return std::make_unique<Packed>(weights, options, releases);
}

int64_t choose_layout(const Tensor& weights, int64_t model_bytes, int64_t held_bytes) {
  int64_t layout = packing() == Packing::Fast ? MOEMESH_LAYOUT_FAST : MOEMESH_LAYOUT_COMPACT;
  if (packing() != Packing::Auto) return layout;
  check(moemesh_weights_affordable_layout(borrow(weights).get(), model_bytes, held_bytes, &layout));
  return layout;
}

}  // namespace

WeightStore& weight_store() {
  static auto* const store = new WeightStore();  // The host frees models during exit.
  return *store;
}

const WeightStore::Entry* WeightStore::find(const Tensor& weights) const {
  const auto found = entries_.find(weights.data);
  if (found == entries_.end()) return nullptr;
  const Tensor& known = found->second.tensor;
  return known.type == weights.type && known.ne == weights.ne ? &found->second : nullptr;
}

WeightStore::Entry& WeightStore::entry_for(const Tensor& weights) {
  watch(weights.buffer);
  return entries_.try_emplace(weights.data, Entry{weights}).first->second;
}

WeightStore::State WeightStore::state_of(const Tensor& weights) const {
  const std::lock_guard table(table_);
  const Entry* entry = find(weights);
  if (entry == nullptr) return {};
  return {entry->packed.get(), entry->lacks_room, entry->is_read_by_gpu};
}

void WeightStore::read(const Tensor& tensor, size_t offset, void* bytes, size_t count) const {
  const auto use = this->use();
  std::unique_lock table(table_);
  const Entry* entry = find(tensor.root());
  const bool has_original = entry == nullptr || entry->has_original;
  table.unlock();
  if (!has_original) return entry->packed->read(tensor.view_offs + offset, bytes, count);
  std::memcpy(bytes, static_cast<const char*>(tensor.data) + offset, count);
}

void WeightStore::note(const Tensor& tensor, Access access) {
  const Tensor& weights = tensor.root();
  if (is_on_ranks(weights)) {
    throw std::runtime_error(std::string("ggml would have to compute with ") + weights.name.data() +
                             ", which lies on the ranks");
  }
  if (!may_be_held(weights)) return;
  {
    const auto use = this->use();
    const std::lock_guard table(table_);
    Entry& entry = entry_for(weights);
    entry.is_read = true;
    restore(entry);
    if (access == Access::Read) return;
    entry.is_read_by_gpu |= access == Access::GpuRead;
    entry.is_written |= access == Access::Write;
    entry.is_settled = true;
    entry.lacks_room = false;
    if (!entry.packed && !entry.as_array) return;
  }
  const std::lock_guard sole_use(use_);
  const std::lock_guard table(table_);
  drop(entry_for(weights));
}

bool WeightStore::is_settled(const Tensor& weights) const {
  if (!may_be_packed(weights)) return true;
  const std::lock_guard table(table_);
  const auto found = entries_.find(weights.data);
  return found != entries_.end() && found->second.is_settled;
}

void WeightStore::settle(Tensor& weights, const PackingSite& site) {
  if (is_settled(weights)) return;
  const std::lock_guard sole_use(use_);
  const std::lock_guard table(table_);
  Entry& entry = entry_for(weights);
  if (std::exchange(entry.is_settled, true)) return;
  try {
    pack(entry, weights, site);
  } catch (const std::bad_alloc&) {
    entry.lacks_room = true;
  }
}

void WeightStore::hold_array(const Tensor& array) {
  constexpr int64_t kMostCopiedBytes = 4 << 20;
  if (!may_be_held(array)) return;
  const auto use = this->use();
  const std::lock_guard table(table_);
  Entry& entry = entry_for(array);
  if (entry.packed || entry.as_array || entry.is_written) return;
  const moemesh_array bytes{
      array.data, MOEMESH_UINT8, 1, {static_cast<int64_t>(ggml::nbytes(&array))}, {}};
  moemesh_memory_options options = moemesh_memory_options_default();
  options.role = bytes.shape[0] <= kMostCopiedBytes ? MOEMESH_ROLE_CONSTANT : MOEMESH_ROLE_FIXED;
  entry.as_array = spread_memory(bytes, options);
}

void WeightStore::pack(Entry& entry, Tensor& weights, const PackingSite& site) {
  const size_t bytes = ggml::nbytes(&weights);
  const Mapping mapping = mapping_of_buffer(weights.buffer);
  // llama.cpp's cache of experts on a GPU reads the originals behind ggml's back.
  const bool replaces = mapping == Mapping::Private && !entry.is_read && !site.is_beside_gpu;
  const bool releases = replaces || mapping == Mapping::File;
  entry.is_locked = is_locked(weights.data, bytes);
  if (entry.is_locked && (!releases || entry.is_read)) return;

  const auto buffer_bytes = static_cast<int64_t>(ggml::backend_buffer_get_size(weights.buffer));
  const bool frees_memory = (replaces || entry.is_locked) && !is_address_space_limited();
  const int64_t model_bytes = std::max(buffer_bytes, mapped_file_bytes());
  const int64_t layout =
      choose_layout(weights, model_bytes, budget_.added() + (frees_memory ? model_bytes : 0));
  // Ranks are there for a model that no one process could hold.
  const int64_t added =
      has_ranks() && has_slices()
          ? 0
          : Packed::bytes_for(weights, layout) -
                (frees_memory ? Packed::bytes_for(weights, MOEMESH_LAYOUT_COMPACT) : 0);
  entry.lacks_room = !budget_.has_room_for(added, site.reserved_bytes);
  if (entry.lacks_room) return;

  if (mapping == Mapping::File) request_pages(weights.data, bytes);
  entry.as_array = nullptr;
  auto packed = has_slices() ? spread(weights, layout, entry.is_locked, releases)
                             : std::make_unique<Packed>(weights, layout, site.context);
  ggml::Buffer* const buffer = replaces ? hidden_twin_of(weights.buffer) : weights.buffer;
  if (entry.is_locked) {
    unlock_pages(weights.data, bytes);
    entry.lacks_room = !packed->is_spread() && !packed->lock();
    if (entry.lacks_room) return static_cast<void>(lock_pages(weights.data, bytes));
  }
  if (releases && !packed->is_spread()) release_pages(weights.data, bytes);
  weights.buffer = buffer;
  entry.has_original = !replaces;
  entry.packed = std::move(packed);
  entry.added_bytes = added;
  budget_.add(added);
  ++version_;
}

void WeightStore::restore(Entry& entry) {
  if (entry.has_original) return;
  entry.packed->keep_original();
  entry.packed->read(0, entry.tensor.data, ggml::nbytes(&entry.tensor));
  entry.has_original = true;
}

void WeightStore::drop(Entry& entry) {
  entry.as_array = nullptr;
  if (!entry.packed) return;
  restore(entry);
  entry.packed = nullptr;
  budget_.add(-std::exchange(entry.added_bytes, 0));
  if (entry.is_locked) lock_pages(entry.tensor.data, ggml::nbytes(&entry.tensor));
  ++version_;
}

void WeightStore::make_room(int64_t bytes) {
  std::unique_lock table(table_);
  int64_t excess = budget_.excess(bytes);
  if (excess <= 0) return;
  table.unlock();
  const std::lock_guard sole_use(use_);
  table.lock();
  for (auto& [address, entry] : entries_) {
    if (excess <= 0 || entry.added_bytes == 0) continue;
    excess -= entry.added_bytes;
    drop(entry);
    entry.lacks_room = true;
  }
}

void WeightStore::watch_memory() {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_look_.load()) return;
  next_look_ = now + std::chrono::seconds(1);
  make_room(0);
  const std::lock_guard table(table_);
  if (!budget_.has_grown()) return;
  for (auto& [address, entry] : entries_) entry.is_settled &= !entry.lacks_room;
  ++version_;
}

void WeightStore::add_spread(const Tensor& weights, std::unique_ptr<Packed> packed) {
  const std::lock_guard table(table_);
  entries_[weights.data] = {
      .tensor = weights, .packed = std::move(packed), .is_settled = true, .has_original = false};
}

void WeightStore::write_spread(const Tensor& weights, size_t offset, const void* bytes,
                               size_t count) {
  std::unique_lock table(table_);
  Packed& packed = *entries_.at(weights.data).packed;
  table.unlock();
  packed.write(offset, bytes, count);
}

void WeightStore::require_intact() const {
  const std::lock_guard table(table_);
  for (const auto& [address, entry] : entries_) {
    if (entry.packed) static_cast<void>(entry.packed->weights());
  }
}

void WeightStore::forget(ggml::Buffer* buffer) {
  const auto* base = static_cast<const char*>(ggml::backend_buffer_get_base(buffer));
  const std::lock_guard sole_use(use_);
  const std::lock_guard table(table_);
  const auto first = entries_.lower_bound(base);
  const auto last = entries_.lower_bound(base + ggml::backend_buffer_get_size(buffer));
  std::for_each(first, last, [&](const auto& item) { budget_.add(-item.second.added_bytes); });
  entries_.erase(first, last);
  ++version_;
}

}  // namespace moemesh::llama
