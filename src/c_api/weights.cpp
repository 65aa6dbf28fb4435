// Weights from memory, packed, and back.
#include "moemesh/weights.h"

#include <vector>

#include "c_api/boundary.h"
#include "core/formats.h"
#include "core/given_sides.h"
#include "lead/spread.h"

namespace c_api = moemesh::c_api;

namespace moemesh::c_api {
namespace {

PackOptions pack_options(const Arguments& read, const moemesh_pack_options* options) {
  const auto given = read.options(options, moemesh_pack_options_default());
  const int64_t layout =
      read.within("layout", given.layout, MOEMESH_LAYOUT_COMPACT, MOEMESH_LAYOUT_FAST);
  return {.memory = read.byte_range<std::byte>("memory", given.memory, given.memory_bytes),
          .layout = layout == MOEMESH_LAYOUT_FAST ? Layout::Fast : Layout::Packed};
}

const lead::Spread& whole_spread(const moemesh_weights& weights) {
  if (weights.tensor.shape() == weights.spread->whole().shape()) return *weights.spread;
  fail("spread weights are read and written whole; got the part {}", describe(weights.tensor));
}

Tensor borrow(const Arguments& read, moemesh_array data, const moemesh_borrow_options& given) {
  if (data.dtype == MOEMESH_INT8) data.dtype = static_cast<moemesh_dtype>(DType::INT8_SCALED);
  Tensor codes = read.outline("data", &data);
  if (!is_weight_format(codes.dtype())) {
    fail("moemesh_weights_borrow: data must be floats or quantised; got {}", describe(codes));
  }
  if (format_of(codes.dtype()).kind == FormatKind::ScalesApart)
    read.required("scales", given.scales);
  return with_given_sides(codes,
                          {.scales = read.optional_tensor("scales", given.scales),
                           .block = ScaleBlock{given.rows_per_scale, given.columns_per_scale},
                           .zero_points = read.optional_tensor("zero_points", given.zero_points),
                           .global_scale = read.optional_tensor("global_scale", given.global_scale),
                           .groups = read.optional_tensor("groups", given.groups)});
}

}  // namespace
}  // namespace moemesh::c_api

moemesh_status moemesh_weights_borrow(const moemesh_array* data,
                                      const moemesh_borrow_options* options,
                                      moemesh_weights** weights) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_weights_borrow");
    moemesh_weights*& made = read.result("weights", weights);
    const auto given = read.options(options, moemesh_borrow_options_default());
    const moemesh::Tensor view = c_api::borrow(read, read.required("data", data), given);
    made = new moemesh_weights{view, data->data != nullptr || view.numel() == 0};
  });
}

moemesh_status moemesh_weights_stack(const moemesh_weights* const* parts, int64_t count,
                                     moemesh_weights** stack) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_weights_stack");
    moemesh_weights*& made = read.result("stack", stack);
    std::vector<moemesh::Tensor> tensors;
    for (int64_t index = 0; index < count; ++index) {
      tensors.push_back(read.tensor("a part", (&read.required("parts", parts))[index]));
    }
    made = new moemesh_weights{moemesh::Tensor::from_list(std::move(tensors))};
  });
}

moemesh_status moemesh_weights_slice(const moemesh_weights* weights, int32_t dim, int64_t begin,
                                     int64_t end, moemesh_weights** slice) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_weights_slice", /*takes_spread=*/true);
    moemesh_weights*& made = read.result("slice", slice);
    const moemesh::Tensor part = read.outline("weights", weights).slice(dim, begin, end);
    made = new moemesh_weights{part, weights->has_data, weights->spread};
  });
}

moemesh_status moemesh_weights_packed_bytes(const moemesh_weights* weights,
                                            const moemesh_pack_options* options, int64_t* bytes) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_weights_packed_bytes");
    read.required("bytes", bytes) =
        moemesh::packed_bytes(read.outline("weights", weights), c_api::pack_options(read, options));
  });
}

moemesh_status moemesh_weights_affordable_layout(const moemesh_weights* weights,
                                                 int64_t model_bytes, int64_t held_bytes,
                                                 int64_t* layout) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_weights_affordable_layout");
    const bool is_fast = moemesh::affordable_layout(read.outline("weights", weights), model_bytes,
                                                    held_bytes) == moemesh::Layout::Fast;
    read.required("layout", layout) = is_fast ? MOEMESH_LAYOUT_FAST : MOEMESH_LAYOUT_COMPACT;
  });
}

moemesh_status moemesh_weights_pack(moemesh_context* context, const moemesh_weights* weights,
                                    const moemesh_pack_options* options, moemesh_weights** packed) {
  return c_api::run_in(context, [&] {
    const c_api::Arguments read("moemesh_weights_pack");
    moemesh_weights*& made = read.result("packed", packed);
    made = new moemesh_weights{
        moemesh::pack(read.tensor("weights", weights), c_api::pack_options(read, options))};
  });
}

moemesh_status moemesh_weights_reserve(const moemesh_weights* like,
                                       const moemesh_pack_options* options,
                                       moemesh_weights** packed) {
  return c_api::run([&] {
    const c_api::Arguments read("moemesh_weights_reserve");
    moemesh_weights*& made = read.result("packed", packed);
    made = new moemesh_weights{
        moemesh::reserve_packed(read.outline("like", like), c_api::pack_options(read, options))};
  });
}

moemesh_status moemesh_weights_write(moemesh_context* context, moemesh_weights* packed,
                                     int64_t offset, const void* bytes, int64_t count) {
  return c_api::run_in(context, [&] {
    const c_api::Arguments read("moemesh_weights_write");
    const auto range = read.byte_range<const std::byte>("bytes", bytes, count);
    if (c_api::is_spread(packed)) return c_api::whole_spread(*packed).write(offset, range);
    moemesh::write_bytes(read.tensor("packed", packed), offset, range);
  });
}

moemesh_status moemesh_weights_read(moemesh_context* context, const moemesh_weights* packed,
                                    int64_t offset, void* bytes, int64_t count) {
  return c_api::run_in(context, [&] {
    const c_api::Arguments read("moemesh_weights_read");
    const auto range = read.byte_range<std::byte>("bytes", bytes, count);
    if (c_api::is_spread(packed)) return c_api::whole_spread(*packed).read(offset, range);
    moemesh::read_bytes(read.tensor("packed", packed), offset, range);
  });
}

void moemesh_weights_free(moemesh_weights* weights) { delete weights; }
