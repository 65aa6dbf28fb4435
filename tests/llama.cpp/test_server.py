import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from gguf_files import LAYERS
from hosted import BIN, LAUNCH, serving, taken_over, wait_until

SLOTS = 3


def send(port, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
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


def server(launcher, model, log):
    options = ["-m", model, "-np", SLOTS, "-c", 30000 * SLOTS, "-t", 2, "--chat-template", "chatml"]
    return serving(*launcher, BIN / "llama-server", *options, log=log)


def busy_slots(port):
    return sum(slot["is_processing"] for slot in ask(port, "/slots")[1])


def test_chats_a_cancelled_request_and_a_clean_shutdown(model, tmp_path):
    words = ["a", "bc", "def", "ghij", "k", "lm"]
    texts = [f"{word} " * count for count, word in enumerate(words, 1)]
    with server((), model, tmp_path / "theirs.log") as (_, port):
        wait_until(lambda: ask(port, "/health")[0] == 200)
        expected = [first_word_odds(port, text) for text in texts]

    log = tmp_path / "ours.log"
    with server(LAUNCH, model, log) as (process, port):
        wait_until(lambda: ask(port, "/health")[0] == 200)
        endless = chat("go on", max_tokens=29000, stream=True)
        with closing(send(port, "/v1/chat/completions", endless)) as connection:
            with connection.getresponse() as stream:
                assert stream.readline().startswith(b"data: ")
                with ThreadPoolExecutor(len(texts)) as pool:
                    odds = list(pool.map(lambda text: first_word_odds(port, text), texts))
            assert busy_slots(port) <= 1
        wait_until(lambda: busy_slots(port) == 0)
        odds.append(first_word_odds(port, texts[0]))

        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=300) == 0

    for ours, theirs in zip(odds, [*expected, expected[0]], strict=True):
        assert max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) < 0.15
    assert "cancel task" in log.read_text()
    assert taken_over(log.read_text())["fused expert layer"] == LAYERS
