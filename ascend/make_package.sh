#!/usr/bin/env bash
# make_package.sh SOC FOLDER [OPERATOR]: leaves custom_opp_*.run in FOLDER, with that operator or
# with all. CMakeLists.txt and report.sh call this.
#
# The build files of an operator project are the vendor's and differ from release to release. So the
# installed msopgen makes a skeleton (CMake files, installer, framework/), our sources replace its
# stubs, and its own build derives the operator info and the aclnn functions from op_host/.
set -euo pipefail
output=$2
operator=${3-}
here=$(cd "$(dirname "$0")" && pwd)
source "$here/soc_names.sh"
unit=$(compute_unit_of "$1")
# msopgen wants one member of the family.
if [[ $unit == ascend910b ]]; then soc=Ascend910B1; else soc=Ascend910_9391; fi
source "$here/find_toolkit.sh"
"$here/check_folder.sh" "$output"

load_toolkit_environment
export ASCEND_HOME_PATH=$toolkit ASCEND_TOOLKIT_HOME=$toolkit
export PATH=$toolkit/python/site-packages/bin:$toolkit/bin:$PATH
export PYTHONPATH=$toolkit/python/site-packages${PYTHONPATH:+:$PYTHONPATH}
if ! command -v msopgen >/dev/null; then
  echo "error: $toolkit has no msopgen; it comes with the CANN toolkit, not the runtime" >&2
  exit 1
fi

# msopgen refuses files that others can write.
umask 022
work=$output/operator_project
rm -rf "$work" "$output"/custom_opp_*.run
mkdir -p "$work"
# Only the name matters: the tensors shape the stubs, which are replaced.
tensor='"param_type": "required", "format": ["ND"], "type": ["fp16"]'
cat >"$work/stub.json" <<JSON
[{"op": "MoeCombine", "input_desc": [{"name": "x", $tensor}], "output_desc": [{"name": "y", $tensor}]}]
JSON
chmod 600 "$work/stub.json"
project=$work/project
msopgen gen -i "$work/stub.json" -f pytorch -c "ai_core-$soc" -lan cpp -out "$project"

for folder in op_host op_kernel; do
  rm -f "$project/$folder"/*.{cpp,h}
  cp "$here/$folder"/*.{cpp,h} "$project/$folder"
done
# The toolkit compiles a kernel for each operator that is registered, and no other.
if [[ -n $operator ]]; then
  sed -i "/^OP_ADD($operator);/! s/^OP_ADD(.*//" "$project"/op_host/*.cpp
fi
python3 - "$project/CMakePresets.json" "$toolkit" "$unit" <<'PYTHON'
import json, sys
path, toolkit, unit = sys.argv[1:]
with open(path) as file:
    presets = json.load(file)
settings = {"ASCEND_CANN_PACKAGE_PATH": toolkit, "ASCEND_COMPUTE_UNIT": unit, "vendor_name": "moemesh"}
for name, value in settings.items():
    presets["configurePresets"][0]["cacheVariables"][name] = {"type": "STRING", "value": value}
with open(path, "w") as file:
    json.dump(presets, file, indent=2)
PYTHON

# The vendor's script carries on after a failure, so its status proves nothing.
(cd "$project" && env -u MAKEFLAGS bash build.sh) || true
packages=("$project"/build_out/custom_opp_*.run)
if [[ ! -f ${packages[0]} ]]; then
  echo "error: the toolkit's build made no package; its messages are above" >&2
  exit 1
fi
cp "${packages[@]}" "$output"
