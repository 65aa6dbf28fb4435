#!/usr/bin/env bash
# Builds the operators, checks and times them on a card, and writes it all to build_out/report.txt.
# It carries on after a failure, and installs nothing outside build_out.
#
#   ascend/report.sh [CARD]
#   ascend/report.sh --rehearse PROGRAM    # only the small checks, with this moe_aclnn_check
set -uo pipefail
cd "$(dirname "$0")" || exit
output=$PWD/build_out
verdicts=()

step() {
  printf '\n#### %s\n' "$*"
  local status=0
  # A deadlock on a card would otherwise wait for ever.
  timeout --foreground 3600 "$@" || status=$?
  if ((status == 0)); then verdicts+=("ok      $*"); else verdicts+=("FAILED  $* (status $status)"); fi
  return "$status"
}

# check_layers SHAPES WORD...
check_layers() {
  local shapes dtype layer
  read -ra shapes <<<"$1"
  for dtype in f16 bf16 int8; do
    for layer in plain deepseek gpt-oss; do
      step "${@:2}" "${shapes[@]}" --dtype "$dtype" --layer "$layer"
    done
  done
}

describe_machine() {
  git describe --always --dirty
  uname -srm
  "${CXX:-g++}" --version | head -n 1
  grep -his '^version' "$toolkit"/*-linux/ascend_toolkit_install.info /usr/local/Ascend/driver/version.info
  npu-smi info
}

check_torch() {
  local python=${PYTHON:-python3}
  if ! "$python" -c 'import torch_npu, pytest; print(torch_npu.__version__)'; then
    verdicts+=("not run the PyTorch binding: $python lacks torch_npu or pytest")
    return
  fi
  step torch/build.sh &&
    step env MOEMESH_TEST_NPU_BINDING="$output/libmoemesh_npu.so" MOEMESH_TEST_NPU_DEVICE="npu:$1" \
      "$python" -m pytest torch/tests
}

check_card() {
  local check=(build_out/moe_aclnn_check --card "$1") dtype
  source ./find_toolkit.sh
  load_toolkit_environment
  describe_machine
  step ./check_vendor_headers.sh
  step ./build.sh && step build_out/custom_opp_*.run --quiet --install-path="$output/opp" || return
  export ASCEND_CUSTOM_OPP_PATH=$output/opp/vendors/moemesh
  check_layers "small 1,2048,768,128,8 8,2048,768,128,8 qwen3-30b" "${check[@]}"
  for dtype in f16 bf16 int8; do step "${check[@]}" base --dtype "$dtype"; done
  check_torch "$1"
}

report() {
  if [[ ${1-} == --rehearse ]]; then check_layers small "$2" --repeats 1; else check_card "${1:-0}"; fi
  printf '\n#### Summary\n'
  printf '%s\n' "${verdicts[@]}"
  echo "Send back $output/report.txt"
  [[ ${verdicts[*]} != *FAILED* ]]
}

mkdir -p "$output"
report "$@" 2>&1 | tee "$output/report.txt"
