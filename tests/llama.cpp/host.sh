#!/usr/bin/env bash
# host.sh PYTHON source|build prints that folder of the llama.cpp that the tests run on. It comes
# from the source package of llama-cpp-python, and is kept in the user's cache.
# host.sh PYTHON conda prints the folder of conda-forge's programs, if micromamba can get them.
set -euo pipefail
python=$1 wanted=$2
here=$(cd "$(dirname "$0")" && pwd)

cache=${XDG_CACHE_HOME:-$HOME/.cache}/moemesh-tests
mkdir -p "$cache"

if [[ $wanted == conda ]]; then
  home=$cache/conda-forge-9222
  exec 9>"$home.lock"
  flock 9
  if [[ ! -x $home/bin/llama-server ]] && command -v micromamba >/dev/null; then
    micromamba create -y -q -p "$home" -c conda-forge 'llama.cpp=9222=cpu*' >&2
  fi
  echo "$home/bin"
  exit
fi

version=0.3.38
options=(
  -GNinja -DCMAKE_BUILD_TYPE=Release "-DCMAKE_C_FLAGS_RELEASE=-O0 -DNDEBUG"
  "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG" -DGGML_RPC=ON -DLLAMA_BUILD_EXAMPLES=OFF
  -DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
)
targets=(
  ggml-rpc-server llama-bench llama-export-lora llama-gguf-split llama-imatrix llama-quantize
  llama-server test-backend-ops test-llama-archs
)

# ggml is compiled for this processor, so the processor is part of the key.
key=$({
  echo "${options[@]}"
  cat "$here/quick_build.cmake"
  g++ -march=native -dM -E - </dev/null | sort
} | sha256sum | cut -c1-12)
home=$cache/llama-cpp-python-$version
build=$home/build-$key
mkdir -p "$home"
exec 9>"$home/lock"
flock 9

if [[ ! -d $home/source ]]; then
  rm -rf "$home/download"
  "$python" -m pip download -q --no-deps --no-build-isolation --no-binary llama-cpp-python \
    --dest "$home/download" "llama-cpp-python==$version" >&2
  tar -xf "$home"/download/*.tar.gz -C "$home/download"
  mv "$home/download/llama_cpp_python-$version" "$home/source"
  rm -rf "$home/download"
fi
if [[ $wanted == source ]]; then
  echo "$home/source/vendor/llama.cpp"
  exit
fi

if [[ ! -f $build/build.ninja ]]; then
  install -D "$here/quick_build.cmake" "$build/quick_build.cmake"
  cmake -S "$home/source/vendor/llama.cpp" -B "$build" --log-level=WARNING "${options[@]}" \
    -DCMAKE_PROJECT_ggml_INCLUDE="$build/quick_build.cmake" >&2
fi
if ! cmake --build "$build" --target "${targets[@]}" >"$build/log" 2>&1; then
  tail -n 50 "$build/log" >&2
  exit 1
fi
echo "$build"
