"""Converting between a tag for each word and labeled spans, by the rules of CoNLL's conlleval."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

OUTSIDE_TAG = "O"
PREFIXED_TAG = re.compile(r"([BIESLU])-(.+)")


class Span(NamedTuple):
    start: int
    end: int  # exclusive
    label: str


def split_tag(tag: str) -> tuple[str, str]:
    """Return the prefix, which is empty if the tag has none, and the label."""
    return (match[1], match[2]) if (match := PREFIXED_TAG.fullmatch(tag)) else ("", tag)


def has_spans(tags: Collection[str]) -> bool:
    """Return False for tags that label each word separately, as parts of speech do."""
    return OUTSIDE_TAG in tags or any(map(PREFIXED_TAG.fullmatch, tags))


def decode_spans(tags: Sequence[str], is_chunked: bool = True) -> list[Span]:
    """Return spans of word indices, from tags in the IOB1, IOB2, IOBES, BILOU or IO scheme.

    Unless `is_chunked`, each word is a span.
    """
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        if tag == OUTSIDE_TAG:
            is_open = False
            continue
        prefix, label = split_tag(tag)
        if is_open and label == spans[-1].label and prefix not in ("B", "S", "U"):
            spans[-1] = Span(spans[-1].start, index + 1, label)
        else:
            spans.append(Span(index, index + 1, label))
        is_open = is_chunked and prefix not in ("E", "L", "S", "U")
    return spans


def encode_span(label: str, word_count: int, known_tags: Collection[str]) -> list[str]:
    """Return the tags of a span's words, in the scheme of `known_tags`."""

    def select_tag(prefixes: str) -> str:
        return next((tag for prefix in prefixes if (tag := f"{prefix}-{label}") in known_tags), label)

    if word_count == 1:
        return [select_tag("SUBI")]
    return [select_tag("BI"), *[select_tag("IB")] * (word_count - 2), select_tag("ELIB")]


def compute_span_metrics(
    predicted: Sequence[Collection[Span]], expected: Sequence[Collection[Span]]
) -> dict[str, float | None]:
    """A span is correct if its start, end and label are."""
    hit_count = sum(len(set(spans).intersection(others)) for spans, others in zip(predicted, expected, strict=True))
    predicted_count = sum(map(len, predicted))
    expected_count = sum(map(len, expected))
    return {
        "span_f1": 2 * hit_count / max(predicted_count + expected_count, 1),
        "span_precision": hit_count / max(predicted_count, 1),
        "span_recall": hit_count / max(expected_count, 1),
    }
