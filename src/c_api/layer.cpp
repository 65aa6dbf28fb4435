// Whole layers from files.
#include "moemesh/layer.h"

#include <array>

#include "c_api/boundary.h"

struct moemesh_layer {
  moemesh::MoeLayer block;
};

namespace moemesh {
namespace {

/// Checks the pointers of one C function's call, and views them as tensors.
class LayerCall {
 public:
  LayerCall(const char* function, const moemesh_layer* layer, moemesh_dtype dtype, int64_t tokens)
      : function_(function), tokens_(tokens) {
    constexpr std::array kTypes = {DType::Float32, DType::Float16, DType::BFloat16};
    if (layer == nullptr) fail("{}: layer is null", function);
    if (dtype < 0 || dtype >= std::ssize(kTypes)) {
      fail("{}: dtype must be MOEMESH_FLOAT32, _FLOAT16 or _BFLOAT16; got {}", function, dtype);
    }
    dtype_ = kTypes.at(static_cast<size_t>(dtype));
    hidden_ = layer->block.spec().hidden_size();
  }

  [[nodiscard]] Tensor rows(const char* name, const void* data, int64_t width, DType dtype) const {
    if (tokens_ < 0 || width < 0) {
      fail("{}: {} cannot be [{}, {}]", function_, name, tokens_, width);
    }
    if (data == nullptr && tokens_ > 0 && width > 0) fail("{}: {} is null", function_, name);
    return Tensor::view(data, {tokens_, width}, dtype);
  }

  [[nodiscard]] Tensor hidden_states(const char* name, const void* data) const {
    return rows(name, data, hidden_, dtype_);
  }

 private:
  const char* function_;
  int64_t tokens_;
  int64_t hidden_;
  DType dtype_;
};

}  // namespace
}  // namespace moemesh

moemesh_status moemesh_layer_load(const char* path, int32_t number, uint32_t flags,
                                  moemesh_layer** layer) {
  if (layer != nullptr) *layer = nullptr;
  return moemesh::c_api::run([&] {
    if (path == nullptr || layer == nullptr) {
      moemesh::fail("moemesh_layer_load: {} is null", path == nullptr ? "path" : "layer");
    }
    if (flags > MOEMESH_LOAD_FAST) moemesh::fail("moemesh_layer_load: unknown flags {}", flags);
    const auto layout =
        flags == MOEMESH_LOAD_FAST ? moemesh::Layout::Fast : moemesh::Layout::Packed;
    *layer = new moemesh_layer{moemesh::MoeLayer::load(
        path, {.layer = number, .pack = flags != MOEMESH_LOAD_IN_PLACE, .layout = layout})};
  });
}

void moemesh_layer_free(moemesh_layer* layer) { delete layer; }

int64_t moemesh_layer_hidden_size(const moemesh_layer* layer) {
  return layer == nullptr ? 0 : layer->block.spec().hidden_size();
}

int64_t moemesh_layer_num_experts(const moemesh_layer* layer) {
  return layer == nullptr ? 0 : layer->block.spec().num_experts();
}

int64_t moemesh_layer_top_k(const moemesh_layer* layer) {
  return layer == nullptr ? 0 : layer->block.spec().top_k;
}

moemesh_status moemesh_layer_run(const moemesh_layer* layer, moemesh_dtype dtype, int64_t tokens,
                                 const void* x, void* y) {
  return moemesh::c_api::run([&] {
    const moemesh::LayerCall call("moemesh_layer_run", layer, dtype, tokens);
    call.hidden_states("y", y).copy_from(layer->block(call.hidden_states("x", x)));
  });
}

moemesh_status moemesh_layer_run_experts(const moemesh_layer* layer, moemesh_dtype dtype,
                                         int64_t tokens, const void* x, int64_t slots,
                                         const int32_t* ids, const float* weights, void* y) {
  return moemesh::c_api::run([&] {
    const moemesh::LayerCall call("moemesh_layer_run_experts", layer, dtype, tokens);
    call.hidden_states("y", y).copy_from(layer->block.experts(
        call.hidden_states("x", x), call.rows("ids", ids, slots, moemesh::DType::Int32),
        call.rows("weights", weights, slots, moemesh::DType::Float32)));
  });
}
