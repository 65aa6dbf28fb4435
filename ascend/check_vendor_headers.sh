#!/usr/bin/env bash
# Type-checks the kernels, the operator definitions and the aclnn code against an installed CANN
# toolkit. It needs a host compiler and the toolkit's headers, but no NPU.
#
#   ASCEND_CANN_PACKAGE_PATH=/usr/local/Ascend/ascend-toolkit/latest ascend/check_vendor_headers.sh
set -euo pipefail
source "$(dirname "$0")/find_toolkit.sh"
cd "$(dirname "$0")"
cxx=${CXX:-g++}

arch_dirs=("$toolkit"/*-linux)
arch_dir=${arch_dirs[0]}
api=$arch_dir/ascendc/include
asc=$arch_dir/asc
if [[ -f $asc/include/kernel_operator.h ]]; then
  # CANN 9 moved the headers, and its build gives every kernel the version macros.
  folders=("$asc" "$asc"/{include,impl}/{,adv_api,basic_api,utils} "$arch_dir/tikcpp/tikcfw")
  flags=(-D__NPU_ARCH__=2201 -include "$arch_dir/include/version/asc_devkit_version.h")
elif [[ -f $api/basic_api/kernel_operator.h ]]; then
  folders=("$api"/basic_api/{,impl,interface} "$api"/highlevel_api/{,lib})
  flags=(-DASCENDC_DEBUG=1)
else
  echo "error: $toolkit has no kernel_operator.h; CANN 8.1 or later is needed" >&2
  exit 1
fi
folders+=("$arch_dir/include" "$toolkit/tools/tikicpulib/lib/include")
includes=("${folders[@]/#/-isystem}")

# What the toolkit's own build generates or links into place.
shim=$(mktemp -d)
trap 'rm -rf "$shim"' EXIT
mkdir "$shim/lib"
echo '#include "lib/matmul/matmul_intf.h"' >"$shim/lib/matmul_intf.h"
echo '#define GET_TILING_DATA(name, address) const TILING_DATA name{}; (void)(address)' \
  >"$shim/generated.h"

check_kernel() {
  local source=op_kernel/$1.cpp tiling
  shift
  tiling=$(sed -n 's/.*REGISTER_TILING_DEFAULT(\(.*\));/\1/p' "$source")
  echo "$source $*"
  "$cxx" -std=c++17 -fsyntax-only -D__CCE_AICORE__=220 -D__DAV_C220__ -D__CCE_KT_TEST__=1 \
    -DASCENDC_CPU_DEBUG=1 -D_GLIBCXX_USE_CXX11_ABI=0 -DTILING_DATA="$tiling" "${flags[@]}" \
    "${@/#/-DDTYPE_}" -include "$shim/generated.h" "${includes[@]}" -idirafter "$shim" "$source"
}

check_host() {
  local standard=$1 source
  shift
  for source; do
    echo "$source"
    "$cxx" -std="$standard" -fsyntax-only -Wall -Wextra -Werror -D_GLIBCXX_USE_CXX11_ABI=0 -I. \
      "${includes[@]}" "$source"
  done
}

# Only the Cube's type is compiled into a kernel.
for type in half bfloat16_t; do
  for kernel in moe_routing_top_k moe_expert_ffn moemesh_route moemesh_matmul; do
    check_kernel "$kernel" X="$type"
  done
  check_kernel moemesh_ffn UP="$type"
done
check_kernel moemesh_ffn UP=int8_t
check_kernel moe_combine
check_kernel moemesh_combine
check_host c++11 op_host/*.cpp
check_host c++17 aclnn/*.cpp

echo "clean against $toolkit"
