#!/usr/bin/env bash
# Builds libmoemesh_npu.so for the torch and torch_npu of $PYTHON, in the given folder or in
# ascend/build_out. It needs no toolkit.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
output=${1:-$here/../build_out}
source "$here/flags.sh"
npu=$("$python" -c '
import importlib.util, sys
spec = importlib.util.find_spec("torch_npu") or sys.exit("error: torch_npu is not installed")
print(spec.submodule_search_locations[0])')

mkdir -p "$output"
read -ra cxx <<<"${CXX:-g++}"
"${cxx[@]}" "${torch_flags[@]}" -O1 -I"$here/.." -isystem "$npu/include" \
  -isystem "$npu/include/third_party/op-plugin" -isystem "$npu/include/third_party/acl/inc" \
  "$here/binding.cpp" -L"$npu/lib" -ltorch_npu "${torch_libraries[@]}" -Wl,--no-undefined \
  -o "$output/libmoemesh_npu.so"
echo "Load it after importing torch_npu: torch.ops.load_library('$output/libmoemesh_npu.so')"
