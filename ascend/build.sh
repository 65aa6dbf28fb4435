#!/usr/bin/env bash
# Builds build_out/custom_opp_*.run and build_out/moe_aclnn_check with the toolkit at
# ASCEND_CANN_PACKAGE_PATH. It does what the `default` preset does, on CMake from 3.16.
#
#   ascend/build.sh [Ascend910B1 | Ascend910B2 | Ascend910B3 | Ascend910B4 | Ascend910_93]
set -euo pipefail
source "$(dirname "$0")/soc_names.sh"
soc=${1:-Ascend910B1}
if (($# > 1)) || ! compute_unit_of "$soc" >/dev/null; then
  echo "usage: build.sh [SOC]" >&2
  exit 2
fi
source "$(dirname "$0")/find_toolkit.sh"
cd "$(dirname "$0")"
cmake -S . -B build_out -DCMAKE_BUILD_TYPE=Release -DASCEND_CANN_PACKAGE_PATH="$toolkit" \
  -DASCEND_SOC="$soc"
cmake --build build_out
echo "Install with:" "$PWD"/build_out/custom_opp_*.run
