"""Token counts: reported ones, and rough ones for text that no tokenizer has seen."""

import re
from string import ascii_letters

from msgspec import Struct

MAX_COUNT = 10**12
MEDIA_BYTES = 8 << 10  # shorter base64 costs about as much whether it is text or media
MEDIUM = "data:;base64,"  # stands for base64 that was left out
MEDIA_TOKENS = 1000  # an image, a clip or a file, until replies tell better
MAX_ID = 200  # characters of a response's id
# Opaque proofs of earlier reasoning, which clients send back and no model reads.
UNREAD_FIELDS = ("signature", "thought_signature", "thoughtSignature", "encrypted_content")
_LONGEST_LIKELY_TOKEN = 14  # bytes
_BASE64 = re.compile(r"[\w+/=\\-]+", re.ASCII)  # of either alphabet
_LINE_END = re.compile(r"\r\n|\n|\\r\\n|\\n")  # decoded or not
_CASES = str.maketrans(ascii_letters, "a" * 26 + "A" * 26)
_SHORTEST_LINE = 60  # of base64 that is wrapped

_FINISH_REASONS = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "eos_token"), "stop"),
    **dict.fromkeys(
        ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"), "length"
    ),
    "word": "stop",  # these two are llama.cpp's
    "limit": "length",
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("content_filter", "refusal"), "content_filter"),
    **dict.fromkeys(("abort", "cancelled"), "abort"),
}


class Usage(Struct, gc=False):
    """What one source has reported. None is unknown."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    finish_reason: str | None = None

    def over(self, other: "Usage") -> "Usage":
        """These figures, with the other's where these have none."""
        return Usage(
            other.prompt_tokens if self.prompt_tokens is None else self.prompt_tokens,
            other.completion_tokens if self.completion_tokens is None else self.completion_tokens,
            other.reasoning_tokens if self.reasoning_tokens is None else self.reasoning_tokens,
            other.cached_tokens if self.cached_tokens is None else self.cached_tokens,
            self.finish_reason or other.finish_reason,
        )


class Amount(Struct, gc=False):
    """Of some part of a prompt: rough tokens as `Size` has them, but a number of media."""

    text: float = 0
    non_ascii: float = 0
    media: float = 0
    token_ids: float = 0

    def add(self, other: "Amount", times: float = 1) -> None:
        self.text += other.text * times
        self.non_ascii += other.non_ascii * times
        self.media += other.media * times
        self.token_ids += other.token_ids * times


def first_count(*values: object) -> int | None:
    for value in values:
        if type(value) is int and 0 <= value <= MAX_COUNT:
            return value
    return None


def total(counts: list[int | None]) -> int | None:
    """The sum, if every part is known."""
    known = [count for count in counts if count is not None]
    return sum(known) if known and len(known) == len(counts) else None


def finish_reason(reported: object) -> str | None:
    """In OpenAI's words."""
    return _FINISH_REASONS.get(reported.lower()) if isinstance(reported, str) else None


def rough_tokens(text: str) -> tuple[float, float]:
    """Tokens as if it were English, and those that other scripts add."""
    if text.isascii():
        return len(text) / 4, 0
    return len(text) / 4, (len(text.encode(errors="replace")) - len(text)) / 3


def is_base64(text: str) -> bool:
    """Whether nearly all of a long text is."""
    middle = text[len(text) // 2 : len(text) // 2 + 256]
    if " " in middle:
        return False
    lines = _LINE_END.split(middle)
    sample = "".join(lines)
    if not _BASE64.fullmatch(sample) or any(len(line) < _SHORTEST_LINE for line in lines[1:-1]):
        return False
    # Names and paths are mostly lower case, and hex or DNA is of one case.
    cases = sample.translate(_CASES)
    upper, lower = cases.count("A"), cases.count("a")
    is_mixed = 0 < lower <= 3 * upper
    is_blank = sample.count("A") + sample.count("/") > len(sample) / 2  # bytes of 0 or 255
    return (is_mixed or is_blank) and text.count(" ") < len(text) / 500


def delta_tokens(texts: list[str]) -> int:
    """Most events carry one token, or a few short words; a slow reader gets many merged."""
    merged = [text for text in texts if len(text.encode()) > _LONGEST_LIKELY_TOKEN]
    if merged:
        texts = [text for text in texts if len(text.encode()) <= _LONGEST_LIKELY_TOKEN]
    words = len(" ".join(texts).split()) + sum(map(str.isspace, texts))
    return words + sum(round(sum(rough_tokens(text))) for text in merged)
