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
    tests/* | aclnn/*) flags=(-std=c++17 -O0) ;;
  esac
  "${cxx[@]}" "${flags[@]}" -Wall -Wextra -ffp-contract=off -pthread -fPIC -fvisibility=hidden \
    -I. -Iemulator/include -Itest_runtime/include \
    ${extra_flags[@]+"${extra_flags[@]}"} -MMD -MF "$object.d" -c "$source" -o "$object"
}

emulator=(op_host/*.cpp)
for source in emulator/*.cpp; do
  [[ $source == emulator/main.cpp ]] || emulator+=("$source")
done

# build_program NAME WORD...: compiles the words that name sources, and links all into $build/NAME.
build_program() {
  local name=$1 word linked=() running=() pid failed=0
  shift
  for word; do
    if [[ $word != *.cpp ]]; then
      linked+=("$word")
      continue
    fi
    linked+=("$(object_of "$word")")
    if ((${#running[@]} >= jobs)); then
      wait "${running[0]}" || failed=1
      running=("${running[@]:1}")
    fi
    compile "$word" &
    running+=($!)
  done
  for pid in "${running[@]}"; do wait "$pid" || failed=1; done
  ((failed == 0)) || exit 1
  "${cxx[@]}" -pthread ${extra_flags[@]+"${extra_flags[@]}"} "${linked[@]}" -o "$build/$name"
}

build_simulator() { build_program moe_cpu_sim emulator/main.cpp host/*.cpp "${emulator[@]}"; }
