#!/usr/bin/env bash
# Builds each operator of operators.txt by itself, checks and times it on a card, times the vendor's
# grouped matmul beside it, and writes it all to build_out/report.txt. It carries on after a failure,
# a crash or a hang, and installs nothing outside build_out.
set -uo pipefail
cd "$(dirname "$0")" || exit
source ./read_operators.sh
source ./report_steps.sh
source ./soc_names.sh

usage() {
  cat <<'USAGE'
usage: report.sh [CARD] [--compile-only] [--soc NAME] [--shapes 'SHAPE...']

  ascend/report.sh                                      everything, on card 0
  ascend/report.sh --compile-only --soc Ascend910_93    needs no card

--soc matters only where no card answers; its default is Ascend910B1.
A SHAPE is small, base, qwen3-30b or T,H,I,E,K.
USAGE
}

card=0
compile_only=false
soc=Ascend910B1
shapes=(small "1,2048,768,128,8" "8,2048,768,128,8" qwen3-30b base)
readonly build_seconds=3600 check_seconds=300

parse_arguments() {
  while (($#)); do
    case $1 in
      --help) usage && exit ;;
      --compile-only) compile_only=true ;;
      --soc) soc=${2-} && shift && compute_unit_of "$soc" >/dev/null || return ;;
      --shapes) read -ra shapes <<<"${2-}" && shift && ((${#shapes[@]} > 0)) || return ;;
      '' | *[!0-9]*) return 1 ;;
      *) card=$1 ;;
    esac
    shift
  done
}

# Why no check can run, if none can.
no_card=

build_programs() {
  local program
  step "configure" "$check_seconds" cmake -S . -B "$work/programs" -DCMAKE_BUILD_TYPE=Release \
    -DASCEND_CANN_PACKAGE_PATH="$toolkit"
  for program in moe_aclnn_check moe_vendor_matmul; do
    step "build $program" "$build_seconds" cmake --build "$work/programs" --target "$program"
  done
}

find_card() {
  local found
  if $compile_only; then
    no_card="--compile-only was given"
  elif [[ ! -x $work/programs/moe_aclnn_check ]]; then
    no_card="moe_aclnn_check was not built"
  elif ! step "open card $card" "$check_seconds" "$work/programs/moe_aclnn_check" small \
    --card "$card" --check card; then
    no_card="card $card did not open"
  else
    found=$(sed -n 's/^SoC: //p' "$step_log")
    if compute_unit_of "$found" >/dev/null 2>&1; then
      soc=$found
    else
      record FAILED "card $card is '$found', which the operators do not support"
      no_card="the card is not supported"
    fi
  fi
}

# install_package NAME [OPERATOR]: builds that operator or all, and makes checks use the result.
install_package() {
  local folder=$work/$1
  export ASCEND_CUSTOM_OPP_PATH=$folder/opp/vendors/moemesh
  step "build $1 for $soc" "$build_seconds" ./make_package.sh "$soc" "$folder" "${@:2}" &&
    step "install $1" "$check_seconds" "$folder"/custom_opp_*.run --quiet --install-path="$folder/opp"
}

# can_check NAME OBSTACLE: says why not, if not.
can_check() {
  local reason=${2:-$no_card}
  [[ -n $reason ]] || return 0
  record "not run" "check $1: $reason"
  return 1
}

# check_shapes LABEL PROGRAM WORD...: each shape has a process of its own.
check_shapes() {
  local shape hung=false
  for shape in "${shapes[@]}"; do
    if $hung; then
      record "not run" "check $1 $shape: an earlier shape hung"
    elif ! step "check $1 $shape" "$check_seconds" "$work/programs/$2" "$shape" --card "$card" "${@:3}"; then
      hung=$step_timed_out
    fi
  done
}

# check_cases NAME CHECK DTYPES LAYERS
check_cases() {
  local dtype layer
  for dtype in $3; do
    for layer in $4; do
      check_shapes "$1 $dtype $layer" moe_aclnn_check --check "$2" --dtype "$dtype" --layer "$layer"
    done
  done
}

check_operator() {
  local obstacle='' check dtypes layers
  step "type-check $1" "$build_seconds" ./check_vendor_headers.sh "$1"
  install_package "$1" "$1" || obstacle="it was not installed"
  can_check "$1" "$obstacle" || return
  while IFS='|' read -r _ check dtypes layers; do
    check_cases "$1" "$check" "$dtypes" "$layers"
  done < <(operator_rows "$1")
}

time_vendor() {
  local obstacle='' dtype
  [[ -x $work/programs/moe_vendor_matmul ]] || obstacle="moe_vendor_matmul was not built"
  can_check aclnnGroupedMatmulV4 "$obstacle" || return
  for dtype in f16 bf16 int8; do
    check_shapes "aclnnGroupedMatmulV4 $dtype" moe_vendor_matmul --dtype "$dtype"
  done
}

check_torch() {
  local python=${PYTHON:-python3} obstacle=''
  local probe='import importlib.util as u; exit(not all(map(u.find_spec, ("torch_npu", "pytest"))))'
  "$python" -c "$probe" 2>/dev/null || obstacle="$python lacks torch_npu or pytest"
  can_check "the PyTorch binding" "$obstacle" || return
  step "build the PyTorch binding" "$build_seconds" torch/build.sh "$work" &&
    step "check the PyTorch binding" "$build_seconds" env MOEMESH_TEST_NPU_DEVICE="npu:$card" \
      MOEMESH_TEST_NPU_BINDING="$work/libmoemesh_npu.so" "$python" -m pytest torch/tests
}

# The package that users install, on every kind of layer that an FFN was checked on.
check_whole_package() {
  local obstacle='' check dtypes layers
  install_package package || obstacle="the whole package was not installed"
  can_check layer "$obstacle" || return
  while IFS='|' read -r _ _ check dtypes layers; do
    [[ $check != ffn ]] || check_cases layer layer "$dtypes" "$layers"
  done <<<"$operator_table"
  check_torch
}

report() {
  local part
  step "accept the folder" "$check_seconds" ./check_folder.sh "$work" || { cat "$step_log" && return; }
  step "describe the machine" "$check_seconds" ./describe_machine.sh
  step "find the toolkit" "$check_seconds" bash ./find_toolkit.sh || { cat "$step_log" && return; }
  source ./find_toolkit.sh
  load_toolkit_environment
  # CANN's errors would otherwise go to files in the home folder.
  export ASCEND_SLOG_PRINT_TO_STDOUT=1 ASCEND_GLOBAL_LOG_LEVEL=3
  for part in definitions programs; do
    step "type-check the $part" "$build_seconds" ./check_vendor_headers.sh "$part"
  done
  build_programs
  find_card
  # The vendor's code goes first, since a kernel of ours that hangs may leave the card unusable.
  time_vendor
  for part in $(operator_names); do check_operator "$part"; done
  check_whole_package
}

parse_arguments "$@" || {
  usage >&2
  exit 2
}
begin_report "$PWD/build_out" || exit
report
end_report
