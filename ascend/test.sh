#!/usr/bin/env bash
# Every check of the kernels that needs neither a toolkit nor a card. It needs g++ and python3.
# An argument selects the emulator's tests whose names contain it.
set -euo pipefail
cd "$(dirname "$0")"
python3 -B lint_kernels.py
python3 -B tests/test_lint.py
source ./compile_emulator.sh
build_simulator
# One library stands for ACL, aclnn and the operator package.
build_program libcust_opapi.so test_runtime/*.cpp "${emulator[@]}" -shared
on_test_runtime=(aclnn/acl_device.cpp host/*.cpp "-L$build" -lcust_opapi -ldl "-Wl,-rpath,\$ORIGIN")
build_program moe_aclnn_check aclnn/main.cpp "${on_test_runtime[@]}"
build_program moe_vendor_matmul aclnn/vendor_matmul.cpp "${on_test_runtime[@]}"
build_program moe_tests tests/*.cpp "${emulator[@]}" "${on_test_runtime[@]}"

unset ASCEND_CUSTOM_OPP_PATH ASCEND_OPP_PATH
"$build/moe_tests" "$@"
(($# == 0)) || exit 0
"$build/moe_cpu_sim" small
ASCEND_TEST_PROGRAMS=$build python3 -B tests/test_report.py
