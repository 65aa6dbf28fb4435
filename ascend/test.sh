#!/usr/bin/env bash
# Every check of the kernels that needs neither a toolkit nor a card. It needs g++ and python3.
# An argument selects the emulator's tests whose names contain it.
set -euo pipefail
cd "$(dirname "$0")"
python3 -B lint_kernels.py
python3 -B tests/test_lint.py
source ./compile_emulator.sh
build_program moe_cpu_sim emulator/main.cpp
build_program moe_tests tests/*.cpp
"$build/moe_tests" "$@"
"$build/moe_cpu_sim" small
