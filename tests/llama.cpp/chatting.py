"""llama-server and its client."""

import http.client
import json
from contextlib import closing, contextmanager
from pathlib import Path

from hosted import BIN, descendants, serving, wait_until

SLOTS = 3


def send(port, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    return connection


def ask(port, path, body=None):
    with closing(send(port, path, body)) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def chat(text, **options):
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "temperature": 0, "ignore_eos": True, **options}


def first_word_odds(port, text):
    """Also checks the whole answer's form."""
    body = chat(text, max_tokens=16, logprobs=True, top_logprobs=3, cache_prompt=False)
    status, reply = ask(port, "/v1/chat/completions", body)
    assert status == 200, reply
    choice = reply["choices"][0]
    assert len(choice["message"]["content"]) == reply["usage"]["completion_tokens"] == 16
    return [word["logprob"] for word in choice["logprobs"]["content"][0]["top_logprobs"]]


@contextmanager
def server(launcher, model, log, threads=2, folder=BIN, *others):
    """Yields the process and its port once the model is loaded."""
    options = ["-m", model, "-np", SLOTS, "-c", 30000 * SLOTS, "--chat-template", "chatml"]
    command = (*launcher, folder / "llama-server", *options, *others, "-t", threads)
    with serving(*command, log=log) as (process, port):
        wait_until(lambda: ask(port, "/health")[0] == 200)
        yield process, port


def process_of_rank(launcher, rank):
    for process in descendants(launcher.pid):
        settings = Path(f"/proc/{process}/environ").read_bytes().split(b"\0")
        if {b"OMPI_COMM_WORLD_RANK=%d" % rank, b"PMI_RANK=%d" % rank} & set(settings):
            return process
    raise AssertionError(f"rank {rank} is not running")
