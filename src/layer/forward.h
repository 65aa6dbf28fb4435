#pragma once

#include "moemesh/layer.h"

// The block in terms of the public ops, for x of [T, H]. Any tensor may be on a device or a mesh.
namespace moemesh::layer {

MoeRoutingTopkResult route(const LayerSpec& spec, const Tensor& x);

/// For a layer with token_experts. `token_ids` has an integer for each row of x.
MoeRoutingTopkResult route_by_table(const LayerSpec& spec, const Tensor& x,
                                    const Tensor& token_ids);

/// These two write to `out`, if there is one.
Tensor routed_experts(const LayerSpec& spec, const Tensor& x, const Tensor& ids,
                      const Tensor& weights, const Tensor& out = {});

Tensor forward(const LayerSpec& spec, const Tensor& x, const MoeRoutingTopkResult& routing,
               const Tensor& out = {});

}  // namespace moemesh::layer
