#include <fmt/core.h>
#include <moemesh/moemesh.h>

#include <map>
#include <utility>

#include "commands.h"
#include "report.h"

namespace moemesh::cli {
namespace {

/// Each device by whether memory can be had on it.
Json usable_devices() {
  Json devices = Json::array();
  for (const char* name : {"cpu", "ascend", "ascend-sim"}) {
    try {
      Tensor::empty({1}, DType::Float32, parse_device(name));
      devices.push_back(name);
    } catch (const Error&) {
      continue;
    }
  }
  return devices;
}

}  // namespace

int info(bool json) {
  const CpuInfo cpu = cpu_info();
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
                {"threads", num_threads()},
                {"kernels", kernels},
                {"devices", usable_devices()},
                {"families", model_families()}});
    return 0;
  }
  print_field("version", version());
  print_field("cpu", fmt::format("{} (this machine runs {})", cpu.isa, joined(cpu.supported)));
  print_field("threads", std::to_string(num_threads()));
  const char* title = "kernels";
  for (const auto& [isa, formats] : formats_by_isa) {
    print_field(std::exchange(title, ""), isa + ": " + joined(formats));
  }
  print_field("devices", joined(usable_devices()));
  print_field("families", joined(model_families()));
  return 0;
}

}  // namespace moemesh::cli
