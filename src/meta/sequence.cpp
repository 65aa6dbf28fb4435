// Shape functions of attention, the recurrent ops and what feeds them.
#include <algorithm>
#include <bit>

#include "core/cache_formats.h"
#include "core/check.h"
#include "meta/infer.h"
#include "meta/require.h"

namespace moemesh::meta {
namespace {

constexpr int64_t kAny = kAnySize;

void require_floats(std::string_view name, const Tensor& tensor, std::string_view dims,
                    std::initializer_list<int64_t> sizes) {
  require_float(name, tensor);
  require_shape(name, tensor, dims, sizes);
}

void require_index_list(std::string_view name, const Tensor& tensor, std::string_view dims,
                        std::initializer_list<int64_t> sizes) {
  if (!tensor.defined()) return;
  require_indices(name, tensor);
  require_shape(name, tensor, dims, sizes);
}

void require_cache(std::string_view name, const Tensor& cache) {
  if (std::ranges::count(kCacheFormats, cache.dtype()) > 0 && cache.layout() == Layout::Strided)
    return;
  fail("{} must be floats, q8_0, q5_0, q5_1, q4_0, q4_1, iq4_nl or f8_e4m3, and not packed; got {}",
       name, describe(cache));
}

void require_groups(std::string_view name, int64_t groups, int64_t heads) {
  if (groups > 0 && heads % groups == 0) return;
  fail("the heads of {} must divide all {} heads; got {}", name, heads, groups);
}

/// One value for a head, or one for each of its `columns`.
void require_gate_size(std::string_view name, const Tensor& gate, int64_t columns) {
  if (gate.size(-1) == 1 || gate.size(-1) == columns) return;
  fail("the last dim of {} must be 1 or {}; got {}", name, columns, describe(gate));
}

/// The results of a recurrent op, whose output is like `y`.
Specs with_state(const Tensor& y, const Tensor& state, const StateRows& rows) {
  if (state.dtype() != DType::Float32) fail("state must be float32; got {}", describe(state));
  const int64_t sequences = y.size(0);
  require_index_list("sources", rows.sources, "[S]", {sequences});
  require_index_list("destinations", rows.destinations, "[K, S]", {kAny, sequences});
  if (!rows.sources.defined() && state.size(0) != sequences) {
    fail("without sources, state must have a row for each of the {} sequences; got {}", sequences,
         describe(state));
  }
  return {{y.shape(), y.dtype()}, {state.shape(), state.dtype()}};
}

/// The shape of `count` of the table's rows.
Dims shape_of_rows(const Tensor& table, const Tensor& indices) {
  if (table.ndim() < 2) fail("table must have at least two dims; got {}", describe(table));
  require_index_list("indices", indices, "[T]", {kAny});
  Dims shape = table.shape();
  shape[0] = indices.size(0);
  return shape;
}

}  // namespace

Specs attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                const Tensor& sinks, std::optional<float> scale, float softcap, bool /*causal*/,
                const Tensor& cells, const Tensor& slopes) {
  require_floats("q", q, "[T, H, Dk]", {kAny, kAny, kAny});
  const int64_t tokens = q.size(0);
  const int64_t heads = q.size(1);
  require_cache("k", k);
  require_shape("k", k, "[N, Hkv, Dk]", {kAny, kAny, q.size(2)});
  require_groups("k", k.size(1), heads);
  if (q.size(2) == 0) fail("Dk must be at least 1; got q of {}", describe(q));
  require_cache("v", v);
  require_shape("v", v, "[N, Hkv, Dv]", {k.size(0), k.size(1), kAny});
  require_index_list("cells", cells, "[M]", {kAny});
  const int64_t columns = (cells.defined() ? cells : k).size(0);
  if (mask.defined() && mask.ndim() == 3) {
    require_optional("mask", mask, "[H, T, N]", {heads, tokens, columns});
  } else {
    require_optional("mask", mask, "[T, N]", {tokens, columns});
  }
  require_optional("sinks", sinks, "[H]", {heads});
  require_optional("slopes", slopes, "[H]", {heads});
  require_finite("scale", scale.value_or(1));
  require_finite("softcap", softcap);
  if (softcap < 0) fail("softcap must not be negative; got {}", softcap);
  return {{{tokens, heads, v.size(2)}, q.dtype()}};
}

Specs rope(const Tensor& x, const Tensor& positions, const Tensor& frequencies,
           bool /*interleaved*/, int64_t offset, float magnitude, const Tensor& axes) {
  require_float("x", x);
  if (x.ndim() < 3) fail("x must be [..., T, H, D]; got {}", describe(x));
  require_floats("frequencies", frequencies, "[P]", {kAny});
  const int64_t pairs = frequencies.size(0);
  require_index_list("axes", axes, "[P]", {pairs});
  if (axes.defined()) {
    require_index_list("positions", positions, "[A, T]", {kAny, x.size(-3)});
  } else {
    require_index_list("positions", positions, "[T]", {x.size(-3)});
  }
  if (offset < 0 || offset > x.size(-1) - 2 * pairs) {
    fail("{} pairs from offset {} must lie in a head of {}", pairs, offset, x.size(-1));
  }
  require_finite("magnitude", magnitude);
  return {{x.shape(), x.dtype()}};
}

Specs hadamard(const Tensor& x) {
  require_float("x", x);
  if (x.ndim() == 0 || !std::has_single_bit(static_cast<uint64_t>(x.size(-1)))) {
    fail("the last dim of x must be a power of two; got {}", describe(x));
  }
  return {{x.shape(), x.dtype()}};
}

Specs take_rows(const Tensor& table, const Tensor& indices) {
  require_float("table", table);
  return {{shape_of_rows(table, indices), table.dtype()}};
}

Specs set_rows(const Tensor& table, const Tensor& indices, const Tensor& rows) {
  require_cache("table", table);
  if (table.dtype() == DType::F8_E4M3) fail("nothing can be rounded to f8_e4m3 yet");
  require_float("rows", rows);
  if (const Dims shape = shape_of_rows(table, indices); rows.shape() != shape) {
    fail("rows must be {}; got {}", shape_text(shape), describe(rows));
  }
  return {{table.shape(), table.dtype()}};
}

Specs causal_conv(const Tensor& x, const Tensor& weight, const Tensor& state, const StateRows& rows,
                  bool /*silu*/) {
  require_floats("x", x, "[S, T, C]", {kAny, kAny, kAny});
  require_floats("weight", weight, "[C, W]", {x.size(2), kAny});
  if (weight.size(1) == 0) fail("weight must have at least one tap; got {}", describe(weight));
  require_shape("state", state, "[R, C, W - 1]", {kAny, x.size(2), weight.size(1) - 1});
  return with_state(x, state, rows);
}

Specs gated_delta_net(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                      const Tensor& beta, const Tensor& state, const StateRows& rows,
                      std::optional<float> scale, bool /*tiled*/) {
  require_floats("q", q, "[S, T, Hk, Dk]", {kAny, kAny, kAny, kAny});
  const int64_t sequences = q.size(0);
  const int64_t tokens = q.size(1);
  if (q.size(3) == 0) fail("Dk must be at least 1; got q of {}", describe(q));
  require_floats("k", k, "[S, T, Hk, Dk]", {sequences, tokens, q.size(2), q.size(3)});
  require_floats("v", v, "[S, T, H, Dv]", {sequences, tokens, kAny, kAny});
  require_groups("q", q.size(2), v.size(2));
  require_floats("g", g, "[S, T, H, 1 or Dk]", {sequences, tokens, v.size(2), kAny});
  require_gate_size("g", g, q.size(3));
  require_floats("beta", beta, "[S, T, H]", {sequences, tokens, v.size(2)});
  require_shape("state", state, "[R, H, Dv, Dk]", {kAny, v.size(2), v.size(3), q.size(3)});
  require_finite("scale", scale.value_or(1));
  return with_state(v, state, rows);
}

Specs ssm_scan(const Tensor& x, const Tensor& dt, const Tensor& a, const Tensor& b, const Tensor& c,
               const Tensor& state, const StateRows& rows) {
  require_floats("x", x, "[S, T, H, P]", {kAny, kAny, kAny, kAny});
  const int64_t sequences = x.size(0);
  const int64_t tokens = x.size(1);
  require_floats("dt", dt, "[S, T, H]", {sequences, tokens, x.size(2)});
  require_floats("b", b, "[S, T, G, N]", {sequences, tokens, kAny, kAny});
  require_groups("b", b.size(2), x.size(2));
  require_floats("c", c, "[S, T, G, N]", {sequences, tokens, b.size(2), b.size(3)});
  require_floats("a", a, "[H, 1 or N]", {x.size(2), kAny});
  require_gate_size("a", a, b.size(3));
  require_shape("state", state, "[R, H, P, N]", {kAny, x.size(2), x.size(3), b.size(3)});
  return with_state(x, state, rows);
}

}  // namespace moemesh::meta
