"""report.sh on the test runtime, with a mock toolkit, and with failures injected at each stage.

test.sh runs this after building the programs. The mock's compilers compile nothing.
"""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ASCEND = Path(__file__).resolve().parent.parent
PROGRAMS = Path(os.environ["ASCEND_TEST_PROGRAMS"]).resolve()
SHAPE = "3,32,32,4,2"
OPERATORS = {
    name
    for path in ASCEND.glob("op_host/*.cpp")
    for name in re.findall(r"^OP_ADD\((\w+)\);", path.read_text(encoding="utf-8"), re.MULTILINE)
}

TOOLS = {
    # fail_at STAGE: does what $FAILURES, of words like STAGE=HOW, asks for.
    "fail_at": r"""
        [[ " $FAILURES " =~ \ "$1"=([a-z]+)\  ]] || exit 0
        echo "injected at $1"
        case ${BASH_REMATCH[1]} in
          crash) kill -SEGV $PPID ;;
          flood) seq 3000; echo "error: deep in the log"; seq 3000 ;;
          hang) trap '' TERM; echo $$ >>"$MOCK/hung"
            kill -ALRM "$ACL_TEST_WATCHDOG"; exec sleep 999 ;;
          interrupt) echo $$ >>"$MOCK/hung"; kill -TERM "$REPORT_PID"; exec sleep 999 ;;
        esac
        exit 1""",
    "timeout": f"""
        export ACL_TEST_WATCHDOG=$$ REPORT_PID=$PPID
        exec {shutil.which("timeout")} "$1" "$2" watched "${{@:3}}" """,
    # `timeout` takes an alarm for the end of the time only once it is waiting.
    "watched": """
        until read -r _ _ state _ </proc/$PPID/stat && [[ $state == S ]]; do :; done
        exec "$@" """,
    "npu-smi": r"""
        fail_at npu-smi || exit
        printf '%s\n' "| 0 910B3 | OK |" "| NPU Chip | Process id |" "| 0 0 | 12 secret |" """,
    "mock-c++": """
        source=${!#}
        [[ $source == --version || -f $source ]] && fail_at "$source" || exit""",
    "cmake": """
        [[ $1 == --build ]] || { fail_at "cmake$1"; exit; }
        fail_at "$4" && mkdir -p "$2" || exit
        printf '#!/bin/bash\\n[[ ${!#} != card ]] || fail_at card || exit\\n' >"$2/$4"
        echo '[[ $* != *--layer* || -d $ASCEND_CUSTOM_OPP_PATH ]] || exit' >>"$2/$4"
        printf 'exec "%s" "$@" --repeats 1\\n' "$PROGRAMS/$4" >>"$2/$4"
        chmod +x "$2/$4" """,
    "make": "true",
    "mock-python": '[[ $HAS_TORCH ]] && fail_at "python$1" || exit',
    "msopgen": """
        mkdir -p "${!#}"/{op_host,op_kernel,build_out} && cd "${!#}" || exit
        echo '{"configurePresets": [{"cacheVariables": {}}]}' >CMakePresets.json
        echo 'exec mock-build' >build.sh""",
    # A package is named after its operator, or "all".
    "mock-build": r"""
        name=$(sed -n 's/^OP_ADD(\(.*\));/\1/p' op_host/*.cpp)
        [[ $name != *$'\n'* ]] || name=all
        unit=$(grep -o 'ascend910[b_][0-9]*' CMakePresets.json)
        grep -qF "AddConfig(\"$unit\")" op_host/* || exit
        echo "$name $unit" >>"$MOCK/built"
        fail_at "compile:$name" || exit
        printf '#!/bin/bash\nfail_at install:%s || exit\n' "$name" >build_out/custom_opp_mock.run
        echo 'lib=${2#--install-path=}/vendors/moemesh/op_api/lib && mkdir -p "$lib"' \
          "&& { fail_at load:$name || touch \$lib/libcust_opapi.so; }" \
          >>build_out/custom_opp_mock.run
        chmod +x build_out/custom_opp_mock.run""",
}


class ReportTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(prefix="report")
        self.addCleanup(folder.cleanup)
        self.mock = Path(folder.name)
        self.ascend = self.mock / "ascend"
        shutil.copytree(ASCEND, self.ascend, ignore=shutil.ignore_patterns("build_*"))
        header = self.mock / "toolkit/x-linux/asc/include/kernel_operator.h"
        header.parent.mkdir(parents=True)
        header.touch()
        (self.mock / "bin").mkdir()
        for name, script in TOOLS.items():
            (self.mock / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
            (self.mock / "bin" / name).chmod(0o755)

    def keep_one_case_of_each(self, operators=OPERATORS):
        table = self.ascend / "operators.txt"
        rows = [line.split("|") for line in table.read_text().splitlines() if line[0] != "#"]
        table.write_text(
            "".join(
                "|".join(" ".join(cell.split()[:1]) for cell in row) + "\n"
                for row in rows
                if row[0].strip() in operators
            )
        )

    def report(self, *arguments, **variables):
        environment = {
            "PATH": f"{self.mock / 'bin'}:{os.environ['PATH']}",
            "MOCK": str(self.mock),
            "PROGRAMS": str(PROGRAMS),
            "CXX": "mock-c++",
            "PYTHON": "mock-python",
            "ASCEND_CANN_PACKAGE_PATH": str(self.mock / "toolkit"),
            "ACL_TEST_SOC": "Ascend910B3",
            **variables,
        }
        command = [self.ascend / "report.sh", "--shapes", SHAPE, *arguments]
        run = subprocess.run(command, env=environment, capture_output=True, check=False)
        if run.returncode != 2:
            self.text = (self.ascend / "build_out/report.txt").read_text()
            self.summary = self.text.split("\n\n")[0].splitlines()[1:]
        return run.returncode

    def verdicts(self, kind):
        return {line[8:] for line in self.summary if line.startswith(kind)}

    def timed(self):
        return {line.split()[1] for line in self.verdicts("ok") if "ms as a graph" in line}

    def built(self):
        return sorted((self.mock / "built").read_text().splitlines())

    def assert_no_hung_process_is_left(self):
        for pid in (self.mock / "hung").read_text().split():
            try:
                status = Path(f"/proc/{pid}/status").read_text()
            except (FileNotFoundError, ProcessLookupError):
                continue
            self.assertNotIn("State:\tS", status)

    def test_every_operator_is_built_alone_checked_and_timed(self):
        self.assertEqual(self.report(), 0, self.text)
        self.assertEqual(self.timed(), OPERATORS | {"aclnnGroupedMatmulV4", "layer"})
        self.assertEqual(self.built(), sorted(f"{name} ascend910b" for name in OPERATORS | {"all"}))
        self.assertEqual(
            self.verdicts("not run"),
            {"check the PyTorch binding: mock-python lacks torch_npu or pytest"},
        )
        self.assertEqual(self.summary[-1], "The report is complete. Failures: 0")

    def test_a_failed_build_hides_no_other_operator(self):
        self.keep_one_case_of_each()
        failures = (
            "npu-smi=hang op_host/moe_combine.cpp=error op_kernel/moemesh_ffn.cpp=crash "
            "moe_vendor_matmul=error compile:MoemeshRoute=flood compile:MoemeshCombine=hang "
            "install:MoemeshMatmul=crash install:MoeCombine=hang compile:all=crash"
        )
        self.assertEqual(self.report(FAILURES=failures, ACL_TEST_SOC="Ascend910_9382"), 1)
        self.assertEqual(
            self.verdicts("FAILED"),
            {
                "describe the machine: no end after 300 s",
                "type-check the definitions: status 1",
                "type-check MoemeshFfn: status 1",
                "build moe_vendor_matmul: status 1",
                "build MoemeshRoute for Ascend910_9382: status 1",
                "build MoemeshCombine for Ascend910_9382: no end after 3600 s",
                "install MoemeshMatmul: killed by SIGSEGV",
                "install MoeCombine: no end after 300 s",
                "build package for Ascend910_9382: status 1",
            },
        )
        broken = {"MoemeshRoute", "MoemeshCombine", "MoemeshMatmul", "MoeCombine"}
        self.assertEqual(self.timed(), OPERATORS - broken)
        self.assertIn("check MoeCombine: it was not installed", self.verdicts("not run"))
        self.assertIn("MoemeshFfn ascend910_93", self.built())
        self.assertIn("error: deep in the log", self.text)
        self.assertLess(self.text.count("\n"), 1000)
        self.assert_no_hung_process_is_left()

    def test_a_failure_on_the_card_hides_no_other_operator(self):
        self.keep_one_case_of_each()
        failures = "MoemeshRoute=hang MoemeshCombine=crash MoeExpertFfn=error GroupedMatmulV4=hang"
        status = self.report("--shapes", f"{SHAPE} 1,32,32,2,1", ACL_TEST_FAILURES=failures)
        self.assertEqual(status, 1)
        self.assertEqual(
            self.verdicts("FAILED"),
            {
                f"check MoemeshRoute f16 plain {SHAPE}: no end after 300 s",
                f"check MoemeshCombine f16 plain {SHAPE}: killed by SIGSEGV",
                "check MoemeshCombine f16 plain 1,32,32,2,1: killed by SIGSEGV",
                f"check MoeExpertFfn f16 plain {SHAPE}: status 1",
                "check MoeExpertFfn f16 plain 1,32,32,2,1: status 1",
                f"check layer f16 plain {SHAPE}: no end after 300 s",
                f"check layer int8-nz plain {SHAPE}: no end after 300 s",
                f"check layer q4_0 plain {SHAPE}: no end after 300 s",
                f"check aclnnGroupedMatmulV4 f16 {SHAPE}: no end after 300 s",
                f"check aclnnGroupedMatmulV4 bf16 {SHAPE}: no end after 300 s",
                f"check aclnnGroupedMatmulV4 int8 {SHAPE}: no end after 300 s",
            },
        )
        broken = {"MoemeshRoute", "MoemeshCombine", "MoeExpertFfn"}
        self.assertEqual(self.timed(), OPERATORS - broken)
        self.assertIn(
            "check MoemeshRoute f16 plain 1,32,32,2,1: an earlier shape hung",
            self.verdicts("not run"),
        )
        self.assertIn("an injected error", self.text)
        self.assertIn(f"== combine of {SHAPE}", self.text)  # printed before the crash

    def test_every_check_fails_when_its_operator_does_nothing(self):
        self.keep_one_case_of_each()
        failures = " ".join(f"{name}=idle" for name in OPERATORS | {"GroupedMatmulV4"})
        self.assertEqual(self.report(ACL_TEST_FAILURES=failures), 1)
        failed = {line.split()[1] for line in self.verdicts("FAILED")}
        self.assertEqual(failed, OPERATORS | {"aclnnGroupedMatmulV4", "layer"})
        self.assertEqual(self.timed(), set())

    def test_compiling_needs_no_card(self):
        self.keep_one_case_of_each({"MoeCombine"})
        for arguments, variables, failures, reason in [
            (["--compile-only"], {}, 0, "--compile-only was given"),
            (["7"], {}, 1, "card 7 did not open"),
            ([], {"FAILURES": "card=hang"}, 1, "card 0 did not open"),
            ([], {"ACL_TEST_SOC": "Ascend310P3"}, 1, "the card is not supported"),
            (
                [],
                {"FAILURES": "cmake-S=hang moe_aclnn_check=crash"},
                2,
                "moe_aclnn_check was not built",
            ),
        ]:
            with self.subTest(reason):
                status = self.report("--soc", "Ascend910_93", *arguments, **variables)
                self.assertEqual(status, min(failures, 1))
                self.assertEqual(len(self.verdicts("FAILED")), failures)
                self.assertIn("install MoeCombine", self.verdicts("ok"))
                self.assertIn("build package for Ascend910_93", self.verdicts("ok"))
                self.assertIn(f"check MoeCombine: {reason}", self.verdicts("not run"))
                self.assertEqual(self.timed(), set())

    def test_the_binding_is_checked_where_torch_is(self):
        self.keep_one_case_of_each({"MoeCombine"})
        (self.ascend / "torch/build.sh").write_text("#!/bin/bash\ntrue\n")
        self.assertEqual(self.report(HAS_TORCH="1", FAILURES="python-m=hang"), 1)
        self.assertIn("build the PyTorch binding", self.verdicts("ok"))
        self.assertEqual(
            self.verdicts("FAILED"), {"check the PyTorch binding: no end after 3600 s"}
        )

    def test_an_earlier_install_does_not_stand_in_for_a_broken_package(self):
        self.keep_one_case_of_each({"MoeCombine"})
        self.assertEqual(self.report(FAILURES="load:MoeCombine=error"), 1)
        self.assertEqual(self.verdicts("FAILED"), {f"check MoeCombine f16 plain {SHAPE}: status 1"})

    def test_the_report_names_neither_the_users_folders_nor_others_programs(self):
        self.keep_one_case_of_each({"MoeCombine"})
        self.assertEqual(self.report("--compile-only", HOME=str(self.mock)), 0)
        self.assertIn("910B3 | OK", self.text)
        self.assertIn("clean against ~/toolkit", self.text)
        self.assertNotIn(self.mock.name, self.text)
        self.assertNotIn("secret", self.text)

    def test_a_path_that_the_toolkit_cannot_take_is_refused_at_once(self):
        for name in ("my ascend", "\u6607\u817e"):
            self.ascend = self.ascend.rename(self.mock / name)
            self.assertEqual(self.report(), 1)
            self.assertEqual(self.verdicts("FAILED"), {"accept the folder: status 1"})
            self.assertIn("Move the project to a path", self.text)
            self.assertFalse((self.mock / "built").exists())

    def test_a_report_that_cannot_go_on_says_why(self):
        self.assertEqual(self.report(ASCEND_CANN_PACKAGE_PATH=str(self.mock / "absent")), 1)
        self.assertIn("error: no CANN toolkit at", self.text)
        self.assertEqual(self.report(FAILURES="moe_aclnn_check=interrupt"), 130)
        self.assertIn("configure", self.verdicts("ok"))
        self.assertEqual(self.summary[-1], "The report ends early, during: build moe_aclnn_check")
        self.assert_no_hung_process_is_left()

    def test_wrong_arguments(self):
        for arguments in (["--soc", "Ascend310P3"], ["--soc"], ["--shapes", ""], ["--card"]):
            self.assertEqual(self.report(*arguments), 2, arguments)
        self.assertFalse((self.ascend / "build_out").exists())


if __name__ == "__main__":
    unittest.main()
