"""The contenders, and the groups of formats that are reported together."""

from dataclasses import dataclass

FLOAT_FORMATS = ("f32", "f16", "bf16")
COMMON_FORMATS = ("q8_0", "q6_k", "q5_k", "q4_k", "q4_0", "iq4_xs", "q3_k", "mxfp4")
# Those that the fast layout changes.
CODEBOOK_FORMATS = ("iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_s", "iq1_m")


@dataclass(frozen=True)
class Entry:
    program: str
    title: str
    options: tuple[str, ...] = ()  # for the program's command line
    formats: tuple[str, ...] | None = None  # if it runs only some
    by_default: bool = True


CONTENDERS = {
    "packed": Entry("moemesh", "moemesh"),
    "fast": Entry("moemesh", "moemesh, fast layout", ("fast",), CODEBOOK_FORMATS),
    "exact": Entry("moemesh", "moemesh, exact activations", ("exact",), by_default=False),
    "in-place": Entry("moemesh", "moemesh in place", ("in-place",)),
    "ik": Entry("ik", "ik_llama.cpp"),
    "ik-in-place": Entry("ik", "ik_llama.cpp in place", ("in-place",)),
    "ggml": Entry("ggml", "ggml"),
    "ggml-in-place": Entry("ggml", "ggml in place", ("in-place",)),
    "transformers": Entry("transformers", "transformers", formats=FLOAT_FORMATS),
}
# What the same names stand for in a whole model.
MODEL_TITLES = {"packed": "llama.cpp with moemesh", "ggml": "llama.cpp", "ik": "ik_llama.cpp"}


def contenders_of(*programs: str) -> tuple[str, ...]:
    return tuple(name for name, entry in CONTENDERS.items() if entry.program in programs)
