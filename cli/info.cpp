#include <fmt/core.h>
#include <moemesh/moemesh.h>

#include <map>
#include <utility>

#include "commands.h"
#include "report.h"

namespace moemesh::cli {
namespace {

struct Devices {
  Json usable = Json::array();
  std::map<std::string, std::string> unusable;  ///< With the reason.
};

/// A device is usable if memory can be had on it.
Devices try_devices() {
  Devices devices;
  for (const char* name : {"cpu", "ascend", "ascend-sim"}) {
    try {
      Tensor::empty({1}, DType::Float32, parse_device(name));
      devices.usable.push_back(name);
    } catch (const Error& error) {
      devices.unusable[name] = error.what();
    }
  }
  return devices;
}

}  // namespace

int info(bool json) {
  const CpuInfo cpu = cpu_info();
  const Devices devices = try_devices();
  Json kernels = Json::object();
  std::map<std::string, Json> formats_by_isa;
  for (const KernelChoice& kernel : cpu.kernels) {
    const std::string format(dtype_name(kernel.format));
    kernels[format] = kernel.isa;
    formats_by_isa[kernel.isa].push_back(format);
  }
  if (json) {
    print_json({{"version", version()},
                {"isa", cpu.isa},
                {"supported_isas", cpu.supported},
                {"cores", cpu.topology.cores},
                {"hardware_threads", cpu.topology.hardware_threads},
                {"numa_nodes", cpu.topology.numa_nodes},
                {"l2_bytes", cpu.topology.l2_bytes},
                {"l3_bytes", cpu.topology.l3_bytes},
                {"threads", num_threads()},
                {"kernels", kernels},
                {"devices", devices.usable},
                {"unusable_devices", devices.unusable},
                {"families", model_families()},
                {"llama_library", llama_library()}});
    return 0;
  }
  print_field("version", version());
  print_field("cpu", fmt::format("{} (this machine runs {})", cpu.isa, joined(cpu.supported)));
  const auto& [cores, threads, nodes, l2_bytes, l3_bytes] = cpu.topology;
  print_field("topology",
              fmt::format("cores: {}, hardware threads: {}, NUMA nodes: {}, L2: {} KiB, L3: {} MiB",
                          cores, threads, nodes, l2_bytes >> 10, l3_bytes >> 20));
  print_field("threads", std::to_string(num_threads()));
  const char* title = "kernels";
  for (const auto& [isa, formats] : formats_by_isa) {
    print_field(std::exchange(title, ""), isa + ": " + joined(formats));
  }
  print_field("devices", joined(devices.usable));
  for (const auto& [name, reason] : devices.unusable) {
    print_field("", fmt::format("not {}: {}", name, reason));
  }
  print_field("families", joined(model_families()));
  print_field("llama.cpp", "LD_PRELOAD=" + llama_library());
  return 0;
}

}  // namespace moemesh::cli
