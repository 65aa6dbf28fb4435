# Sourced by the scripts beside it.
# shellcheck shell=bash

# compute_unit_of SOC: the family that one package serves, as op_host/moe_op_common.h names it.
compute_unit_of() {
  local name=${1,,}
  case ${name#ascend} in
    910b | 910b[1-4] | 910b2c | 910b4-1) echo ascend910b ;;
    910_93 | 910_93[0-9][0-9]) echo ascend910_93 ;;
    *)
      echo "error: the SoC must be Ascend910B1 to Ascend910B4, or Ascend910_93 for A3; got '$1'" >&2
      return 1
      ;;
  esac
}
