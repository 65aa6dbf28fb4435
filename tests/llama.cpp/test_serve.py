"""`moemesh serve` and `moemesh compare`, on the llama.cpp of the extra."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import numpy as np
import openai
import pytest

from chatting import ask, send
from gguf_files import LAYERS
from hosted import BIN, descendants, serving, taken_over, wait_until
from hub import REPOSITORY, serving_hub
from installed import MPICH_RUN, MPIRUN, require_program, run
from moemesh._commands.compare import kl_divergence
from moemesh._commands.compare_report import markdown

MOEMESH = (sys.executable, "-m", "moemesh")
SERVE = (*MOEMESH, "serve")
SMALL = ("-c", 1024, "--chat-template", "chatml")


@contextmanager
def served(name, tmp_path, *options, launcher=(), env=None):
    log = tmp_path / "log"
    with serving(*launcher, *SERVE, name, *SMALL, *options, log=log, env=env) as (process, port):
        wait_until(lambda: "Try:" in log.read_text() or process.poll() is not None)
        yield process, port, log


def streamed_answer(port):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
        stream = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "hello"}],
            max_tokens=8,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        return [text for chunk in stream if (text := chunk.choices[0].delta.content)]


def refusal(*words, status=1, **options):
    said = run(*words, status=status, **options).stderr
    assert "Traceback" not in said
    return said


@pytest.fixture(scope="module")
def parts(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    run(BIN / "llama-gguf-split", "--split-max-tensors", 15, model, folder / "tiny-Q4_K_M")
    return sorted(folder.iterdir())


@pytest.fixture
def hub(model, parts, tmp_path):
    files = {f"Q4_K_M/{part.name}": part.read_bytes() for part in parts}
    files |= {"tiny-UD-Q2_K_XL.gguf": model.read_bytes(), "mmproj-F16.gguf": b"GGUF"}
    with serving_hub(files, tmp_path / "hub") as hub:
        yield hub


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_file_is_served_and_stopped(model, tmp_path, stop):
    require_program("curl")
    with served(model, tmp_path, "-n", 4) as (process, port, log):
        assert len(streamed_answer(port)) > 1
        (request,) = re.findall(r"^  (curl .*)", log.read_text(), re.M)
        reply = json.loads(run("sh", "-c", request + " --noproxy 127.0.0.1").stdout)
        assert reply["model"] == "model.gguf" and reply["choices"][0]["message"]["content"]
        with closing(send(port, "/v1/models", Origin="https://example.com")) as connection:
            allowed = connection.getresponse().getheader("Access-Control-Allow-Origin")
        assert allowed not in ("*", "https://example.com")
        with closing(send(port, "/", **{"Accept-Encoding": "gzip"})) as connection:
            has_page = connection.getresponse().status == 200
        assert has_page != ("no chat page" in log.read_text())
        process.send_signal(stop)
        assert process.wait(300) == 0
    assert taken_over(log.read_text())["fused expert layer"] == LAYERS


@pytest.mark.parametrize("launcher", [MPIRUN, MPICH_RUN], ids=["Open MPI", "MPICH"])
def test_ranks_of_either_mpi(model, tmp_path, launcher):
    require_program(launcher[0])
    with served(model, tmp_path, launcher=(*launcher, "-n", 2)) as (_, port, log):
        assert len(streamed_answer(port)) == 8
    assert "on 2 ranks" in log.read_text()


def test_the_users_own_llama_cpp(model, tmp_path):
    own = tmp_path / "llama-server"
    own.write_text(f'#!/bin/sh\nexec {BIN}/llama-server "$@" --alias own\n')
    own.chmod(0o755)
    with served(model, tmp_path, "--llama", tmp_path) as (_, port, _):
        assert "own" in json.dumps(ask(port, "/v1/models")[1]["data"][0])
    assert "is no llama-server" in refusal(*SERVE, model, "--llama", tmp_path / "missing")


def test_a_server_that_fails_or_is_killed(model, tmp_path):
    assert "llama-server ended with status 1" in refusal(*SERVE, model, "--typo")
    with served(model, tmp_path) as (process, _, log):
        os.kill(descendants(process.pid)[0], signal.SIGKILL)
        assert process.wait(300) == 1
    assert "lack of memory" in log.read_text()


def test_split_files_of_a_repository_with_and_without_a_network(hub, parts, tmp_path):
    with served(f"{REPOSITORY}:q4_k_m", tmp_path, env=hub.env) as (_, port, _):
        expected = streamed_answer(port)
    assert len(parts) > 1 and hub.sent == sum(part.stat().st_size for part in parts)
    hub.shutdown()
    hub.server_close()
    with served(REPOSITORY, tmp_path, env=hub.env) as (_, port, log):
        assert streamed_answer(port) == expected and "from the cache" in log.read_text()
    assert "Check the network" in refusal(*SERVE, f"{REPOSITORY}:Q2_K_XL", env=hub.env)


def test_a_download_resumes(hub, model, tmp_path):
    chunk = 10 << 20  # The client writes so much at a time.
    name = f"{REPOSITORY}:Q2_K_XL"
    data = hub.files["tiny-UD-Q2_K_XL.gguf"] = model.read_bytes() + bytes(chunk)
    hub.spoil = lambda body: body[:chunk]
    with subprocess.Popen([*SERVE, name], env=hub.env, stderr=subprocess.DEVNULL) as first:
        wait_until(lambda: [part.stat().st_size for part in tmp_path.rglob("*.part")] == [chunk])
        first.terminate()
        assert first.wait(300) == 0
    hub.spoil = bytes
    with served(name, tmp_path, env=hub.env) as (_, port, _):
        assert streamed_answer(port)
    assert hub.sent == len(data)


def test_a_damaged_download_is_not_kept(hub, tmp_path):
    hub.spoil = lambda body: body[::-1]
    assert "arrived damaged" in refusal(*SERVE, f"{REPOSITORY}:Q2_K_XL", env=hub.env)
    assert list(tmp_path.rglob("blobs/*")) == []


def test_wrong_names_and_sizes_download_nothing(hub):
    def said(name, *options):
        return refusal(*SERVE, name, *options, env=hub.env)

    listed = re.findall(r"^  (\S+)", said(f"{REPOSITORY}:Q9"), re.M)
    assert sorted(listed) == [f"{REPOSITORY}:Q4_K_M", f"{REPOSITORY}:UD-Q2_K_XL"]
    assert "no such repository" in said("owner/typo")
    hub.claimed_sizes["tiny-UD-Q2_K_XL.gguf"] = 10**15
    too_large = said(f"{REPOSITORY}:UD-Q2_K_XL")
    assert re.findall(r"^  (\S+)", too_large, re.M) == [f"{REPOSITORY}:Q4_K_M"]
    assert "mpirun" in too_large
    assert "set HF_HOME" in said(f"{REPOSITORY}:UD-Q2_K_XL", "--pack", "OFF")
    hub.files, hub.claimed_sizes = {"model.safetensors": b""}, {}
    assert "only: model.safetensors" in said(REPOSITORY)
    assert hub.sent == 0


def test_wrong_files(parts, tmp_path):
    assert "MODEL first" in refusal(*SERVE, "--port", 1, status=2)
    assert "no file missing.gguf" in refusal(*SERVE, "missing.gguf")
    assert "no GGUF file" in refusal(*SERVE, __file__)
    assert str(parts[0]) in refusal(*SERVE, parts[0].parent)
    (tmp_path / parts[0].name).symlink_to(parts[0])
    assert parts[1].name in refusal(*SERVE, tmp_path / parts[0].name)


def test_compare(model):
    options = ("--depth", 256, "--rounds", 2, "--threads", 1, "--json")
    done = run(*MOEMESH, "compare", model, *options)
    result = json.loads(done.stdout)
    for rows in (result["prompt"], result["generation"]):
        assert [row["depth"] for row in rows] == [0, 256]
        assert all(row["moemesh"] > 0 < row["llama.cpp"] for row in rows)
    assert 0 < result["kl_divergence"] < 1e-3 > result["llama.cpp_kl_divergence"] > 0
    assert len(result["peak_mib"]) == 5 and "depth 256: timing moemesh" in done.stderr

    idle = markdown(result | {"too_busy": False})
    assert "as fast as llama.cpp" in idle and "quality is the same" in idle
    assert result["machine"]["cpu"] in idle
    bad = markdown(result | {"too_busy": True, "kl_divergence": 1})
    assert "too busy to tell" in bad and "differ more than usual" in bad


def test_compare_with_a_broken_model(model, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:100_000])
    assert "cannot load the model" in refusal(*MOEMESH, "compare", tmp_path / "cut.gguf")


def test_the_divergence_of_two_coins():
    fair, bent = np.log([[0.5, 0.5]]), np.log([[0.9, 0.1]])
    assert kl_divergence(fair, bent) == pytest.approx(np.log(5 / 3))
