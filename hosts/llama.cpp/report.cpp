#include "report.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <string>
#include <utility>

#include "buffers.h"
#include "claims.h"

namespace moemesh::llama {
namespace {

std::array<std::atomic<bool>, GGML_TYPE_COUNT> is_missing;

void append(std::string& list, const std::string& item) {
  list += (list.empty() ? "" : ", ") + item;
}

void append_count(std::string& list, int count, const char* noun) {
  if (count > 0) append(list, std::to_string(count) + " " + noun + (count == 1 ? "" : "s"));
}

void append_bytes(std::string& list, size_t bytes, const char* state) {
  char text[64];
  std::snprintf(text, sizeof text, "%.1f MiB %s", static_cast<double>(bytes) / (1 << 20), state);
  if (bytes > 0) append(list, text);
}

std::string missing_formats() {
  std::string names;
  for (int type = 0; type < GGML_TYPE_COUNT; ++type) {
    if (is_missing[type].exchange(false)) append(names, ggml_type_name(ggml_type(type)));
  }
  return names.empty() ? "" : "; ggml keeps those in " + names;
}

void print_unless_repeated(const std::string& text) {
  static std::mutex mutex;
  static std::string latest;
  const std::lock_guard lock(mutex);
  // Not through ggml's log, which many programs silence.
  if (std::exchange(latest, text) != text) std::fputs(text.c_str(), stderr);
}

}  // namespace

void note_missing_format(ggml_type type) { is_missing[type] = true; }

void start_trace() {
  static const char* const path = std::getenv("MOEMESH_LLAMA_TRACE");
  static moemesh_trace* trace = nullptr;
  if (path == nullptr || trace != nullptr) return;
  check(moemesh_trace_start(&trace));
  std::atexit(
      [] { succeeds("cannot save the trace", [] { check(moemesh_trace_save(trace, path)); }); });
}

void Report::count_layer(const ExpertLayer& layer) {
  if (is_printed_) return;
  ++(layer.routing_weights != nullptr ? fused_layers_ : partly_fused_layers_);
  for (const Projection* part : {&layer.gate, &layer.up, &layer.down}) count_weights(part->weights);
}

void Report::count_product(const ggml_tensor& node) {
  if (is_printed_) return;
  ++(node.op == GGML_OP_MUL_MAT_ID ? expert_products_ : dense_products_);
  count_weights(node.src[0]);
}

void Report::count_weights(const ggml_tensor* weights) {
  if (weights == nullptr || !counted_.insert(weights).second) return;
  const Packed* packed = packed_form(*weights);
  (packed == nullptr     ? in_place_bytes_
   : packed->is_spread() ? spread_bytes_
                         : packed_bytes_) += ggml_nbytes(weights);
  if (packed != nullptr) extra_bytes_ += packed->extra_bytes();
}

void Report::print() {
  if (std::exchange(is_printed_, true)) return;
  std::string work;
  append_count(work, fused_layers_, "fused expert layer");
  append_count(work, partly_fused_layers_, "partly fused expert layer");
  append_count(work, expert_products_, "expert product");
  append_count(work, dense_products_, "dense product");
  std::string weights;
  append_bytes(weights, spread_bytes_, "on the ranks");
  append_bytes(weights, packed_bytes_, "packed");
  append_bytes(weights, extra_bytes_, "more for the fast layout (--pack compact saves that)");
  append_bytes(weights, in_place_bytes_, "in place");

  if (work.empty()) {
    work = "nothing";
    weights = "none on the CPU that it can multiply faster";
  } else if (is_beside_gpu()) {
    work += "; large batches stay with the GPU";
  } else if (in_place_bytes_ > 0 && has_lacked_room()) {
    weights += " for lack of memory";
  }
  if (has_callback_) work += "; a callback reads the nodes, so none are fused";
  print_unless_repeated("moemesh: took over " + work + "\nmoemesh: weights: " + weights +
                        missing_formats() + "\n");
}

}  // namespace moemesh::llama
