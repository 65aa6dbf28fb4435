import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from chatting import ask, chat, first_word_odds, send, server
from gguf_files import LAYERS
from hosted import LAUNCH, taken_over, wait_until


def busy_slots(port):
    return sum(slot["is_processing"] for slot in ask(port, "/slots")[1])


def test_chats_a_cancelled_request_and_a_clean_shutdown(model, tmp_path):
    words = ["a", "bc", "def", "ghij", "k", "lm"]
    texts = [f"{word} " * count for count, word in enumerate(words, 1)]
    with server((), model, tmp_path / "theirs.log") as (_, port):
        expected = [first_word_odds(port, text) for text in texts]

    log = tmp_path / "ours.log"
    with server(LAUNCH, model, log) as (process, port):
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
