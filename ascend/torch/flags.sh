# Sourced by the scripts that compile binding.cpp. Sets $torch_flags and $torch_libraries for the
# torch of $python.
# shellcheck shell=bash
# shellcheck disable=SC2034
python=${PYTHON:-python3}
# torch would import torch_npu, which needs the toolkit and the driver.
words=$(TORCH_DEVICE_BACKEND_AUTOLOAD=0 "$python" - <<'PYTHON'
import sysconfig, torch
from torch.utils.cpp_extension import include_paths, library_paths

print(f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}")
print("-DCURRENT_VERSION=V{}R{}".format(*torch.__version__.split(".")))  # for torch_npu's headers
print(*(f"-isystem{path}" for path in [*include_paths(), sysconfig.get_path("include")]), sep="\n")
print(*(f"-L{path}" for path in library_paths()), sep="\n")
PYTHON
)
mapfile -t torch_flags <<<"$words"
torch_flags+=(-std=c++20 -Wall -Wextra -fPIC -shared -fvisibility=hidden)
torch_libraries=(-lc10 -ltorch_cpu)
