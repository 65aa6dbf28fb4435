#include "layout_check.h"

#include <stdexcept>
#include <string>
#include <string_view>

#include "functions.h"

namespace moemesh::llama::ggml {
namespace {

void require_field(bool is_there, const char* field) {
  if (is_there) return;
  throw std::runtime_error(std::string("its ggml has changed a tensor's ") + field);
}

}  // namespace

void check_tensor_layout() {
  constexpr size_t kObjectBytes = 4 * sizeof(void*);
  require_field(tensor_overhead() == sizeof(Tensor) + kObjectBytes, "size");
  const OwnedContext context = make_context(5, 8);

  const Tensor& ids = *set_name(new_tensor_2d(context.get(), kInt32, 3, 5), "ids");
  require_field(ids.type == kInt32 && type_name(kInt32) == std::string_view("i32") &&
                    type_name(kFloat32) == std::string_view("f32"),
                "type");
  require_field(ids.ne == std::array<int64_t, 4>{3, 5, 1, 1}, "shape");
  require_field(ids.nb == std::array<size_t, 4>{4, 12, 60, 60}, "strides");
  require_field(ids.name == std::array<char, 64>{"ids"}, "name");

  alignas(64) std::array<float, 16> values{};
  const std::unique_ptr<Buffer, void (*)(Buffer*)> buffer(
      backend_cpu_buffer_from_ptr(values.data(), sizeof values), backend_buffer_free);
  Tensor* x = new_tensor_2d(context.get(), kFloat32, 4, 2);
  backend_tensor_alloc(buffer.get(), x, values.data());
  require_field(x->buffer == buffer.get() && x->data == values.data(), "memory");

  Tensor* view = view_1d(context.get(), x, 4, 2 * sizeof(float));
  require_field(view->view_src == x && view->view_offs == 2 * sizeof(float), "views");
  Tensor* scaled = scale(context.get(), view, 1.5F);
  require_field(scaled->real(0) == 1.5F, "parameters");
  Tensor* sum = add(context.get(), x, scaled);
  require_field(sum->src[0] == x && sum->src[1] == scaled, "sources");
  require_field(x->op == 0 && sum->op != 0 && sum->op != scaled->op, "op");

  set_input(x);
  set_output(sum);
  require_field(x->flags == kInputFlag && sum->flags == kOutputFlag, "flags");
  build_forward_expand(new_graph_custom(context.get(), 8, false), sum);
  compute_flag = scaled->flags;
  require_field(std::popcount(static_cast<uint32_t>(compute_flag)) <= 1, "flags");
}

}  // namespace moemesh::llama::ggml
