#!/usr/bin/env bash
# Builds the kernels against the emulator and runs them. It needs only g++.
#
#   ascend/build_cpu_sim.sh [small | base | qwen3-30b | T,H,I,E,K] [--soc 910B3] [--dtype int8]
#                           [--layer deepseek]
set -euo pipefail
cd "$(dirname "$0")"
source ./compile_emulator.sh
build_simulator
exec "$build/moe_cpu_sim" "$@"
