#!/usr/bin/env bash
# Prints the versions that a report needs. Fails if a tool for the build is missing.
cd "$(dirname "$0")" || exit
git describe --always --dirty
uname -srm
grep -s PRETTY_NAME /etc/os-release
status=0
for tool in "${CXX:-g++}" cmake make python3; do
  if version=$("$tool" --version); then
    echo "${version%%$'\n'*}"
  else
    echo "error: the build needs $tool" >&2
    status=1
  fi
done
(
  source ./find_toolkit.sh
  grep -is '^version' "$toolkit"/*-linux/ascend_*_install.info /usr/local/Ascend/driver/version.info
)
# Its last table names the programs of everyone who uses a card.
npu-smi info | sed '/Process id/,$d'
exit "$status"
