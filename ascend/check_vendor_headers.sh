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
if [[ ! -f $api/basic_api/kernel_operator.h ]]; then
  echo "error: $toolkit has no <arch>-linux/ascendc/include; CANN 8.1 or later is needed" >&2
  exit 1
fi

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
    -DASCENDC_CPU_DEBUG=1 -DASCENDC_DEBUG=1 -D_GLIBCXX_USE_CXX11_ABI=0 -DTILING_DATA="$tiling" \
    "${@/#/-DDTYPE_}" -include "$shim/generated.h" -isystem "$arch_dir/include" \
    -isystem "$api/basic_api" -isystem "$api/basic_api/impl" -isystem "$api/basic_api/interface" \
    -isystem "$api/highlevel_api" -isystem "$api/highlevel_api/lib" \
    -isystem "$toolkit/tools/tikicpulib/lib/include" -idirafter "$shim" "$source"
}

check_host() {
  local standard=$1 source
  shift
  for source; do
    echo "$source"
    "$cxx" -std="$standard" -fsyntax-only -Wall -Wextra -Werror -D_GLIBCXX_USE_CXX11_ABI=0 -I. \
      -isystem "$arch_dir/include" -isystem "$api/highlevel_api" "$source"
  done
}

# The variants that the definitions in op_host/ list.
for t in half bfloat16_t; do
  for w in "$t" float; do
    check_kernel moe_routing_top_k X="$t" WEIGHTS="$w"
    check_kernel moe_expert_ffn X="$t" WEIGHTS="$w" EXPERT_OUT="$t"
    check_kernel moe_combine EXPERT_OUT="$t" WEIGHTS="$w" Y="$t"
  done
  check_kernel moe_expert_ffn X="$t" WEIGHTS=float EXPERT_OUT=float
  check_kernel moe_combine EXPERT_OUT=float WEIGHTS=float Y="$t"
done
check_kernel moe_combine EXPERT_OUT=float WEIGHTS=float Y=float
check_host c++11 op_host/*.cpp
check_host c++17 aclnn/*.cpp

version=$(sed -n 's/^version=//p' "$arch_dir/ascend_toolkit_install.info" 2>/dev/null || true)
echo "clean against CANN ${version:-of unknown version}"
