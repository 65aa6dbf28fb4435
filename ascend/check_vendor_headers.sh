#!/usr/bin/env bash
# Type-checks the kernels, the operator definitions and the aclnn code against an installed CANN
# toolkit. It needs a host compiler and the toolkit's headers, but no NPU.
#
#   ASCEND_CANN_PACKAGE_PATH=/usr/local/Ascend/ascend-toolkit/latest ascend/check_vendor_headers.sh
#
# Arguments select parts: an operator's name for its kernel, `definitions` or `programs`.
set -euo pipefail
source "$(dirname "$0")/find_toolkit.sh"
cd "$(dirname "$0")"
source ./read_operators.sh
cxx=${CXX:-g++}

arch_dirs=("$toolkit"/*-linux)
arch_dir=${arch_dirs[0]}
api=$arch_dir/ascendc/include
asc=$arch_dir/asc
if [[ -f $asc/include/kernel_operator.h ]]; then
  # CANN 8.5 moved the headers.
  folders=("$asc" "$asc"/{include,impl}/{,adv_api,basic_api,utils} "$arch_dir"/{tikcpp/tikcfw,pkg_inc})
  flags=(-D__NPU_ARCH__=2201)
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

failures=0

check_kernel() {
  local source tiling types type
  source=$(kernel_of "$1")
  types=$(operator_rows "$1" | cut -d '|' -f 1 | xargs)
  tiling=$(sed -n 's/.*REGISTER_TILING_DEFAULT(\(.*\));/\1/p' "$source")
  for type in ${types:-""}; do
    echo "$source $type"
    "$cxx" -std=c++17 -fsyntax-only -D__CCE_AICORE__=220 -D__DAV_C220__ -D__CCE_KT_TEST__=1 \
      -DASCENDC_CPU_DEBUG=1 -D_GLIBCXX_USE_CXX11_ABI=0 -DTILING_DATA="$tiling" "${flags[@]}" \
      ${type:+"-DDTYPE_$type"} -include "$shim/generated.h" "${includes[@]}" -idirafter "$shim" \
      "$source" || ((++failures))
  done
}

check_host() {
  local standard=$1 source
  shift
  for source; do
    echo "$source"
    "$cxx" -std="$standard" -fsyntax-only -Wall -Wextra -Werror -D_GLIBCXX_USE_CXX11_ABI=0 -I. \
      "${includes[@]}" "$source" || ((++failures))
  done
}

mapfile -t operators < <(operator_names)
(($#)) || set -- "${operators[@]}" definitions programs
for part; do
  case $part in
    definitions) check_host c++11 op_host/*.cpp ;;
    programs) check_host c++17 aclnn/*.cpp ;;
    *) check_kernel "$part" ;;
  esac
done

if ((failures > 0)); then
  echo "error: $failures of these checks failed against $toolkit" >&2
  exit 1
fi
echo "clean against $toolkit"
