"""The operators on text, which is an array of `str` objects, and on the bytes of image files."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from io import BytesIO
from itertools import pairwise
from typing import Any

import numpy as np

from pjrtctx._graph.operators.table import MICROSOFT, operator, prepared
from pjrtctx._types.dtypes import Array, DType

Function = Callable[..., Any]

# What C's strtoll and strtod read from the start of a text.
_INTEGER = re.compile(r"\s*[+-]?\d+", re.ASCII)
_FLOAT = re.compile(
    r"\s*[+-]?(?:(0x[\da-f]+\.?[\da-f]*(?:p[+-]?\d+)?)|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|nan)",
    re.ASCII | re.IGNORECASE,
)
_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


def _each(function: Callable[[Any], Any], x: Array, dtype: Any = object) -> Array:
    return np.array(list(map(function, x.ravel().tolist())), dtype).reshape(x.shape)


def _padded(rows: Sequence[list[str]], shape: Sequence[int], fill: str) -> Array:
    width = max(map(len, rows), default=0)
    whole = [row + [fill] * (width - len(row)) for row in rows]
    return np.array(whole, object).reshape(*shape, width)


def _pattern(text: str, takes_longest: bool = False) -> Any:
    """ONNX's patterns are RE2's, whose classes and choices differ from those of Python's `re`."""
    import re2

    options = re2.Options()
    options.longest_match, options.log_errors = takes_longest, False
    try:
        return re2.compile(text, options)
    except re2.error as error:
        raise ValueError(f"its pattern {text!r} is not valid for RE2: {error}") from None


def _full_match(*, pattern: str = "") -> Function:
    matches = _pattern(pattern).fullmatch
    return lambda x: _each(lambda text: matches(text) is not None, x, bool)


def _found(pattern: Any, text: str, least: int) -> Iterator[str]:
    """After a match that is too short, the search goes on from its second character."""
    data, at = text.encode(), 0
    while at < len(data) and (match := pattern.search(data, at)):
        start, at = match.span()
        if len(token := data[start:at].decode()) >= least:
            yield token
        else:
            at = start + _first_length(data, start)


def _between(separator: Any, text: str) -> Iterator[str]:
    """A separator that matches nothing takes the next character with it."""
    data, at = text.encode(), 0
    while at <= len(data) and (match := separator.search(data, at)):
        yield data[at : match.start()].decode()
        at = max(match.end(), match.start() + _first_length(data, match.start()))
    yield data[at:].decode()


def _first_length(data: bytes, at: int) -> int:
    return len(data[at : at + 4].decode(errors="ignore")[:1].encode()) or 1


def _tokenizer(
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Function:
    if mincharnum < 1 or not (separators or tokenexp):
        raise ValueError("it needs separators or a tokenexp, and a mincharnum of at least 1")
    by_character = list(separators) == [""] if separators else tokenexp == "."
    patterns = [_pattern(each, takes_longest=True) for each in separators or [tokenexp]]

    def tokens(text: str) -> list[str]:
        if by_character or not separators:
            return list(text if by_character else _found(patterns[0], text, mincharnum))
        parts = [text]
        for pattern in patterns:
            parts = [
                new for old in parts for new in _between(pattern, old) if len(new) >= mincharnum
            ]
        return parts

    def tokenize(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise ValueError(f"its input must have one or two axes, not {x.ndim}")
        rows = list(map(tokens, x.flat))
        rows = [["\x02", *row, "\x03"] for row in rows] if mark and any(rows) else rows
        return _padded(rows, x.shape if x.size else x.shape[:-1], pad_value)

    return tokenize


def _change_of_case(action: str, locale: str) -> Callable[[str], str]:
    """Changes each character by itself, as the C library does, and leaves the locale alone."""
    language = re.split("[_.@-]", locale)[0]
    turkish = {"LOWER": {"I": "\u0131"}, "UPPER": {"i": "\u0130"}}.get(action, {})
    special = turkish if language in ("tr", "az") else {}
    whole = _CASES[action]

    @cache
    def change(letter: str) -> str:
        if locale in ("C", "POSIX") and not letter.isascii():
            return letter
        options = whole(letter), letter.title() if action == "UPPER" else whole(letter)[0], letter
        return special.get(letter) or next(each for each in options if len(each) == 1)

    return lambda text: (
        whole(text) if text.isascii() and not special else "".join(map(change, text))
    )


def _normalizer(
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Function:
    change = _change_of_case(case_change_action, locale)
    fold = _change_of_case("NONE" if is_case_sensitive or not stopwords else "LOWER", locale)
    dropped = set(map(fold, stopwords))

    def normalize(x: Array) -> Array:
        if x.shape[:-1] not in ((), (1,)) or not x.ndim or not x.size:
            raise ValueError(f"its input must have the shape [C] or [1, C], not {list(x.shape)}")
        kept = [change(text) for text in x.flat if fold(text) not in dropped]
        return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)

    return normalize


def _splitter(*, delimiter: str = "", maxsplit: int = -1) -> Function:
    def parts(text: str) -> list[str]:
        text = text if delimiter else text.strip()
        return text.split(delimiter or None, maxsplit) if text else []

    def split(x: Array) -> tuple[Array, Array]:
        rows = list(map(parts, x.flat))
        return _padded(rows, x.shape, ""), np.array(list(map(len, rows)), np.int64).reshape(x.shape)

    return split


def _vectorizer(
    *,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_strings: Sequence[str] = (),
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Function:
    pool = pool_strings or pool_int64s
    grams = [
        tuple(pool[at : at + length])
        for length, ends in enumerate(pairwise([*ngram_counts, len(pool)]), 1)
        for at in range(*ends, length)
    ]
    numbers, columns = {gram: at for at, gram in enumerate(grams)}, np.array(ngram_indexes)
    factors = np.array(weights if weights and mode != "TF" else [1] * len(grams), np.float32)
    accumulate: Any = {"TF": np.add.at, "TFIDF": np.add.at, "IDF": np.put}[mode]

    def found(row: list[Any]) -> Iterator[int]:
        for length in range(min_gram_length, min(max_gram_length, len(row)) + 1):
            for step in range(1, min(max_skip_count + 1, len(row)) + 1 if length > 1 else 2):
                windows = zip(*(row[at * step :] for at in range(length)), strict=False)
                yield from (numbers[gram] for gram in windows if gram in numbers)

    def vectorize(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise ValueError(f"its input must have one or two axes, not {x.ndim}")
        y = np.zeros((*x.shape[:-1], columns.max() + 1), np.float32)
        for row, counts in zip(np.atleast_2d(x).tolist(), np.atleast_2d(y), strict=True):
            hits = np.fromiter(found(row), np.intp)
            accumulate(counts, columns[hits], factors[hits])
        return y

    return vectorize


def _murmur_hash(*, seed: int = 0, positive: int = 1) -> Function:
    import mmh3

    def hashes(x: Array) -> Array:
        if x.dtype.itemsize < 4:
            raise ValueError(f"it cannot hash {x.dtype}")
        keys = (each.encode() if x.dtype == object else each.tobytes() for each in x.flat)
        found = [mmh3.hash(key, seed % 2**32, signed=not positive) for key in keys]
        return np.array(found, np.uint32 if positive else np.int32).reshape(x.shape)

    return hashes


def as_text(x: Array) -> Array:
    """Writes numbers as ONNX Runtime's Cast does."""

    def written(number: Any) -> str:
        if isinstance(number, float):
            return f"{number:.8g}".replace("nan", "NaN").replace("inf", "INF")
        return number if isinstance(number, str) else str(int(number))

    return _each(written, x)


def as_numbers(x: Array, dtype: DType) -> Array:
    """Reads the number at the start of each text, as ONNX Runtime's Cast does."""
    is_whole = dtype.kind == "b" or "int" in dtype.name

    def read(text: str) -> float:
        match = (_INTEGER if is_whole else _FLOAT).match(text)
        if not match or (
            is_whole and not -(2**63) <= int(match[0]) < 2 ** (63 + (dtype.kind != "i"))
        ):
            raise ValueError(f"the text {text!r:.40} is not a number that {dtype} can hold")
        return (
            int(match[0]) % 2**64 if is_whole else (float.fromhex if match[1] else float)(match[0])
        )

    with np.errstate(over="ignore"):
        return _each(read, x, np.uint64 if is_whole else np.float64).astype(dtype)


def _image_decoder(*, pixel_format: str = "RGB") -> Function:
    from PIL import Image

    def decode(data: Array) -> Array:
        image = Image.open(BytesIO(data.tobytes()))
        if pixel_format == "Grayscale":
            return np.array(image.convert("L"))[..., None]
        return np.array(image.convert("RGB"))[..., :: {"RGB": 1, "BGR": -1}[pixel_format]]

    return decode


@operator("StringConcat")
def concatenate(a: Array, b: Array) -> Array:
    return np.asarray(a + b, object)


prepared("ImageDecoder")(_image_decoder)
prepared("MurmurHash3", MICROSOFT)(_murmur_hash)
prepared("RegexFullMatch")(_full_match)
prepared("StringNormalizer")(_normalizer)
prepared("StringSplit")(_splitter)
prepared("TfIdfVectorizer")(_vectorizer)
prepared("Tokenizer", MICROSOFT)(_tokenizer)
