"""The vocabulary inside a GGUF file, as a tokenizer that gives llama.cpp's ids."""

from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors
from tokenizers import pre_tokenizers as splitters
from tokenizers.models import BPE

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "\u2581"

# What llama.cpp ties to the name of a pre-tokenizer.
_LIKE_GPT2 = {"gpt-2", "phi-2", "gigachat", "mellum", "mpt", "olmo", "jais", "trillion", "exaone4"}
_SINGLE_DIGITS = {"refact", "starcoder", "smollm", "command-r", "codeshell", "exaone", "mellum2"}
_ALIASES = {"pixtral": "tekken", "hunyuan": "qwen2", "stablelm2": "qwen2", "solar-open": "qwen2"}
_TAKES_WHOLE_WORDS_AND_ADDS_BOS = {
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano"),
    *("lfm2", "tekken"),
}

_STOP_TEXTS = {
    *("<|eot_id|>", "<|eot|>", "<|eom_id|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "</s>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>"),
    *("<turn|>", "<|tool_response>", "[e~[", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
# These stop too. Each has a key, and without it the usual spellings.
_STOPS_OF_CODE = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


class Vocabulary:
    def __init__(self, path: str, keys: dict[str, Any]) -> None:
        self._path, self._keys = path, keys
        self._tokens: list[str] = self._get("tokens", [])
        self._ids = {token: number for number, token in enumerate(self._tokens)}
        self._kind = self._get("model")

    def _get(self, name: str, default: Any = None) -> Any:
        return self._keys.get(f"tokenizer.ggml.{name}", default)

    def id_of(self, role: str) -> int | None:
        """`role` is one of bos, eos, unknown, padding and so on."""
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._kind == "llama" else {}
        number: int | None = self._get(f"{role}_token_id", usual.get(role))
        # Files write 2^32 - 1 for none.
        return None if number is None or number >= (len(self._tokens) or 2**31) else number

    def stop_ids(self) -> list[int]:
        texts = _STOP_TEXTS & self._ids.keys()
        # In gpt-oss's format, <|end|> only ends one of a reply's messages.
        if {"<|return|>", "<|call|>"} <= texts or {"<|calls|>", "<|flush|>"} <= texts:
            texts.discard("<|end|>")
        if "<|tool_response>" in texts:
            texts.discard("</s>")
        for role, spellings in _STOPS_OF_CODE.items():
            if self.id_of(role) is None:
                texts.update([text for text in spellings if text in self._ids][:1])
        named = map(self.id_of, ("eos", "eot", "eom", *_STOPS_OF_CODE))
        numbers = [*named, *sorted(self._ids[text] for text in texts)]
        return [number for number in dict.fromkeys(numbers) if number is not None]

    def tokenizer(self) -> Any:
        if not self._tokens:
            raise ValueError(f"{self._path}: the file holds no tokenizer")
        builders = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma}
        if self._kind not in builders:
            raise self._unsupported(f"the kind of tokenizer {self._kind!r}")
        backend, adds_bos = builders[self._kind]()
        self._add_whole_tokens(backend)
        roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        named = {f"{name}_token": self._text_of(role) for name, role in roles.items()}
        templates = {
            key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": value
            for key, value in self._keys.items()
            if f"{key}.".startswith("tokenizer.chat_template.")
        }
        tokenizer: Any = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_object=backend,
            name_or_path=self._path,
            chat_template=templates if len(templates) > 1 else templates.get("default"),
            **named,
        )
        tokenizer.backend_tokenizer.post_processor = self._framing(adds_bos)
        return tokenizer

    def _unsupported(self, what: str) -> ValueError:
        return ValueError(
            f"{self._path}: {what} is not supported; load the tokenizer from the model's "
            "Hugging Face folder instead"
        )

    def _text_of(self, role: str) -> str | None:
        number = self.id_of(role)
        return None if number is None else self._tokens[number]

    def _merges(self) -> list[tuple[str, str]]:
        # The first half may itself be a space.
        cuts = ((merge, merge.find(" ", 1)) for merge in self._get("merges", []))
        pairs = ((merge[:cut], merge[cut + 1 :]) for merge, cut in cuts)
        return [(a, b) for a, b in pairs if {a, b, a + b} <= self._ids.keys()]

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        name = self._get("pre") or "default"
        name = _ALIASES.get(name, name)
        is_like_llama3 = name in _TAKES_WHOLE_WORDS_AND_ADDS_BOS
        backend = Tokenizer(BPE(self._ids, self._merges(), ignore_merges=is_like_llama3))
        backend.pre_tokenizer = splitters.Sequence(self._splitters(name))
        backend.decoder = decoders.ByteLevel()
        return backend, is_like_llama3

    def _splitters(self, name: str) -> list[Any]:
        def split(pattern: str) -> Any:
            return splitters.Split(Regex(pattern), "isolated")

        gpt2 = splitters.ByteLevel(add_prefix_space=False)
        if name in _LIKE_GPT2:
            return [gpt2]
        if name in _SINGLE_DIGITS:
            return [splitters.Digits(individual_digits=True), gpt2]
        if name in ("default", "falcon"):
            marks = r"\p{P}$+<=>^~|" + ("`" if name == "falcon" else "")
            numbers = [splitters.Digits()] if name == "default" else []
            return [split(f"[{marks}]+"), gpt2, *numbers, split("[0-9]{3}")]
        # transformers has no public name for its table.
        from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

        if name not in GGUF_PRE_TOKENIZER_SPLITS:
            raise self._unsupported(f"the pre-tokenizer {name!r}")
        as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
        return [split(GGUF_PRE_TOKENIZER_SPLITS[name]), as_bytes]

    def _with_marked_spaces(self, merges: list[tuple[str, str]], adds_space: bool) -> Tokenizer:
        unknown = self._text_of("unknown")
        backend = Tokenizer(BPE(self._ids, merges, unk_token=unknown, byte_fallback=True))
        marking = [normalizers.Replace(" ", _SPACE)]
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend(_SPACE)] * adds_space + marking
        )
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * adds_space)
        return backend

    def _sentencepiece(self) -> tuple[Tokenizer, bool]:
        """SentencePiece joins the pair whose result has the best score."""
        scores = self._get("scores") or [0.0] * len(self._tokens)
        best_first = sorted(self._ids, key=lambda token: (-scores[self._ids[token]], len(token)))
        merges = [
            (token[:cut], token[cut:])
            for token in best_first
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in self._ids and token[cut:] in self._ids
        ]
        return self._with_marked_spaces(merges, self._get("add_space_prefix", True)), True

    def _gemma(self) -> tuple[Tokenizer, bool]:
        backend = self._with_marked_spaces(self._merges(), adds_space=False)
        backend.pre_tokenizer = splitters.Split(Regex(r"\n+"), "isolated")
        return backend, True

    def _add_whole_tokens(self, backend: Tokenizer) -> None:
        # Phi-3's take the white space behind them, which no key says.
        name = self._keys.get("general.name", "").lower()
        strips = "phi-3" in name or "phi3" in name
        types = self._get("token_type") or [1] * len(self._tokens)
        backend.add_tokens(
            [
                AddedToken(
                    token,
                    special=kind != _USER_DEFINED,
                    normalized=False,
                    rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for token, kind in zip(self._tokens, types, strict=True)
                if token and (kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or token in _STOP_TEXTS)
            ]
        )

    def _framing(self, adds_bos: bool) -> Any:
        wanted = {"bos": self._get("add_bos_token", adds_bos), "eos": self._get("add_eos_token")}
        ends = {role: self.id_of(role) for role, is_wanted in wanted.items() if is_wanted}
        ends = {role: number for role, number in ends.items() if number is not None}
        single = [part for part in ("bos", "$A", "eos") if part == "$A" or part in ends]
        return processors.TemplateProcessing(
            single=single,
            pair=single + [part.replace("$A", "$B") for part in single],
            special_tokens=[
                {"id": role, "ids": [number], "tokens": [self._text_of(role)]}
                for role, number in ends.items()
            ],
        )
