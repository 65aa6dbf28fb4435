# Sourced by the scripts beside it: an incremental build with nothing but the compiler.
# CXX, CXXFLAGS and JOBS are honoured.
# shellcheck shell=bash
build=${BUILD_DIR:-build_sim}
read -ra cxx <<<"${CXX:-g++}"
read -ra extra_flags <<<"${CXXFLAGS:-}"
jobs=${JOBS:-$(nproc)}
if ! command -v "${cxx[0]}" >/dev/null; then
  echo "error: ${cxx[0]} is missing; install g++ 7.5 or later, or set CXX" >&2
  exit 1
fi

# Objects of another compiler or other flags are not reused.
if [[ ! -f $build/command || $(<"$build/command") != "${cxx[*]} ${extra_flags[*]-}" ]]; then
  rm -rf "$build/objects"
  mkdir -p "$build/objects"
  echo "${cxx[*]} ${extra_flags[*]-}" >"$build/command"
fi

object_of() { echo "$build/objects/${1//\//_}.o"; }

is_current() {
  local object=$1 file
  [[ -f $object && -f $object.d ]] || return 1
  while read -r file; do
    [[ -e $file && ! $file -nt $object ]] || return 1
  done < <(tr -s ' \134' '\n' <"$object.d" | grep -v ':$')
}

compile() {
  local source=$1 object flags=(-std=c++17 -O1)
  object=$(object_of "$source")
  is_current "$object" && return
  case $source in
    op_host/*) flags=(-std=c++11 -O1) ;;
    emulator/cube.cpp | emulator/vector*.cpp | host/*) flags=(-std=c++17 -O3) ;;
    # Narrowing into an 8- or 16-bit parameter wraps silently on the device.
    emulator/kernels.cpp) flags+=(-Wconversion -Wno-sign-conversion -Werror=conversion) ;;
    tests/*) flags=(-std=c++17 -O0) ;;
  esac
  "${cxx[@]}" "${flags[@]}" -Wall -Wextra -ffp-contract=off -pthread -I. -Iemulator/include \
    ${extra_flags[@]+"${extra_flags[@]}"} -MMD -MF "$object.d" -c "$source" -o "$object"
}

# build_program NAME SOURCE...: links the sources with the emulator into $build/NAME.
build_program() {
  local name=$1 source objects=() running=() pid failed=0
  shift
  for source in emulator/*.cpp host/*.cpp op_host/moe_plan.cpp op_host/moe_cube_tiling.cpp; do
    [[ $source == emulator/main.cpp ]] || set -- "$@" "$source"
  done
  for source; do
    objects+=("$(object_of "$source")")
    if ((${#running[@]} >= jobs)); then
      wait "${running[0]}" || failed=1
      running=("${running[@]:1}")
    fi
    compile "$source" &
    running+=($!)
  done
  for pid in "${running[@]}"; do wait "$pid" || failed=1; done
  ((failed == 0)) || exit 1
  "${cxx[@]}" -pthread ${extra_flags[@]+"${extra_flags[@]}"} "${objects[@]}" -o "$build/$name"
}
