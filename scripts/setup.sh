# Sourced by the scripts beside it: goes to the checkout's root and installs what they lack.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

venv=${MOEMESH_VENV:-$PWD/.venv}
llama_build=$PWD/build/llama-cpp
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)}
export PIP_DISABLE_PIP_VERSION_CHECK=1
# Packages are installed without bytecode. If none were written, every process that a test starts
# would compile torch and transformers again.
unset PYTHONDONTWRITEBYTECODE

say() { printf '\n== %s\n' "$*" >&2; }

# Installs those of the named Debian packages that are missing. Scripts that run at once take turns.
need() {
  if ! command -v apt-get >/dev/null; then
    echo "no apt-get here, so these Debian packages' equivalents are taken as present: $*" >&2
    return
  fi
  flock 9
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" update
  "${apt[@]}" -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${missing[@]}" >/dev/null
} 9<scripts/setup.sh

need_compiler() {
  need g++ git cmake ninja-build libfmt-dev nlohmann-json3-dev libcli11-dev libhwloc-dev python3-yaml
}

need_test_libraries() {
  need_compiler
  need libgtest-dev libgmock-dev openmpi-bin mpich
}

# Configures a preset. The generator needs PyYAML, which the first python3 on PATH may lack.
configure() {
  local python
  for python in python3 /usr/bin/python3; do
    "$python" -c 'import yaml' 2>/dev/null && break
  done
  cmake --preset "$1" --log-level=WARNING -DMOEMESH_WERROR="${CI:-OFF}" \
    -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')" "${@:2}" >/dev/null
}

# PyPI's torch for Linux brings gigabytes of CUDA with it, so that is the last resort.
create_environment() {
  local torch_home
  if torch_home=$(python3 -c 'import torch; print(torch.__path__[0] + "/..")' 2>/dev/null); then
    python3 -m venv "$venv"
    echo "$torch_home" >"$(echo "$venv"/lib/python3*/site-packages)/torch.pth"
  elif command -v micromamba >/dev/null; then
    micromamba create -y -q -p "$venv" -c conda-forge python=3.11 pip numpy pytorch-cpu
  else
    python3 -m venv "$venv"
  fi
}

# Makes the project's own Python environment, with all that pyproject.toml names.
need_python() {
  need python3-venv python3-dev
  if [[ ! -x $venv/bin/python ]]; then
    say "creating $venv"
    create_environment
  fi
  local requirements
  requirements=$("$venv/bin/python" - <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)
groups = [project["build-system"]["requires"], project["project"]["dependencies"]]
groups += project["dependency-groups"].values()
print(*(name for group in groups for name in group), sep="\n")
PYTHON
  )
  if [[ $requirements != "$(cat "$venv/requirements.txt" 2>/dev/null)" ]]; then
    say "installing Python packages"
    "$venv/bin/python" -m pip install -q --no-compile --root-user-action=ignore -r <(echo "$requirements")
    echo "$requirements" >"$venv/requirements.txt"
  fi
}

install_wheel() {
  "$venv/bin/python" -m pip install -q --root-user-action=ignore --no-deps --force-reinstall "$@"
}

# Objects serve again in another clone, and in the wheel, which is built from nothing each time.
# In depend mode, a miss costs no extra run of the preprocessor.
use_ccache() {
  need ccache
  export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache
  export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=true CCACHE_DEPEND=true
}

# Installs what a user gets: a wheel that was built from the sdist.
install_moemesh() {
  need_compiler
  need_python
  use_ccache
  say "building moemesh"
  rm -rf build/dist build/sdist
  "$venv/bin/python" -m build --no-isolation --sdist --outdir build/dist
  # Unpacked to the same place each time, so that a compiler cache can help.
  mkdir build/sdist
  tar -xf build/dist/*.tar.gz -C build/sdist --strip-components=1
  "$venv/bin/python" -m build --no-isolation --wheel --outdir build/dist build/sdist \
    -Cbuild-dir=build -Ccmake.define.MOEMESH_WERROR="${CI:-OFF}"
  install_wheel build/dist/*.whl
}

# install_llama [BUILD OPTION...] installs the llama.cpp of the extra `serve`, with only the kernels
# of ggml that this processor would load. Its build is kept in $llama_build.
install_llama() {
  need_compiler
  need_python
  use_ccache
  say "building llama.cpp"
  mkdir -p "$llama_build"
  (
    flock 8
    "$venv/bin/python" -m build --no-isolation --wheel --outdir "$llama_build/dist" packages/llama-cpp \
      -Cbuild-dir="$llama_build" -Ccmake.define.MOEMESH_ONLY_THIS_CPU=ON \
      -Ccmake.define.MOEMESH_FOR_CI="${CI:-OFF}" "$@"
    install_wheel "$(find "$llama_build/dist" -name '*.whl' | sort -V | tail -n 1)"
  ) 8>"$llama_build.lock"
}

# run_stages <prefix> <name>... calls the function <prefix>_<name> for each name, and times it.
run_stages() {
  local prefix=$1 name start
  shift
  for name; do
    if ! declare -F "${prefix}_$name" >/dev/null; then
      echo "$0: no stage '$name'; there are: $(compgen -A function "${prefix}_" | cut -d_ -f2- | xargs)" >&2
      exit 2
    fi
  done
  for name; do
    say "$prefix $name"
    start=$SECONDS
    "${prefix}_$name"
    echo "$prefix $name passed in $((SECONDS - start)) s" >&2
  done
}
