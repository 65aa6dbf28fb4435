# Sourced by the scripts beside it. Sets $toolkit to the CANN toolkit's folder, or exits.
# shellcheck shell=bash
toolkit=${ASCEND_CANN_PACKAGE_PATH:-${ASCEND_HOME_PATH:-/usr/local/Ascend/ascend-toolkit/latest}}
if [[ ! -d $toolkit ]]; then
  cat >&2 <<MESSAGE
error: no CANN toolkit at $toolkit
Install CANN 8.1 or later and set ASCEND_CANN_PACKAGE_PATH to its folder.
Without a toolkit, ascend/build_cpu_sim.sh runs the same kernels on the CPU.
MESSAGE
  exit 1
fi
toolkit=$(cd "$toolkit" && pwd)

load_toolkit_environment() {
  local - script
  set +eu  # the vendor's script reads unset variables
  for script in "$toolkit/bin/setenv.bash" "$toolkit/set_env.sh"; do
    # shellcheck source=/dev/null
    if [[ -f $script ]]; then source "$script"; fi
  done
  return 0
}
