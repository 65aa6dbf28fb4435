#pragma once

#include <array>

#include "moemesh/layer.h"

namespace moemesh::layer {

/// Pointers to every matrix of a LayerSpec, undefined ones included.
template <class Spec>
auto matrices_of(Spec& spec) {
  return std::array{&spec.router,      &spec.experts.gate, &spec.experts.up,  &spec.experts.down,
                    &spec.shared.gate, &spec.shared.up,    &spec.shared.down, &spec.shared_router,
                    &spec.latent_in,   &spec.latent_out};
}

/// The same for the biases, the norms and the experts' scales.
template <class Spec>
auto biases_of(Spec& spec) {
  return std::array{&spec.routing.logit_bias,
                    &spec.routing.select_bias,
                    &spec.expert_options.gate_bias,
                    &spec.expert_options.up_bias,
                    &spec.expert_options.down_bias,
                    &spec.expert_options.gate_scale,
                    &spec.expert_options.up_scale,
                    &spec.expert_options.down_scale,
                    &spec.shared_gate_scale,
                    &spec.shared_up_scale,
                    &spec.shared_down_scale,
                    &spec.router_norm,
                    &spec.experts_norm,
                    &spec.latent_norm};
}

/// What placing relies on. The ops check the rest at each call.
void check_layer_spec(const LayerSpec& spec);

/// The same layer, packed or on a device as the options ask. Mapped pages are dropped as they are
/// copied, so the source and the copy are never both resident.
LayerSpec place(LayerSpec spec, const LoadOptions& options);

}  // namespace moemesh::layer
