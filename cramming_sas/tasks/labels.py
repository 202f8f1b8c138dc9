"""Interpreting the label column of a user's task as classes, sets of labels or a regression target."""

import json
import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from ..errors import UserError

MAX_CLASSES = 1000
MAX_INTEGER_CLASSES = 20  # with more distinct integers, the column may hold either class ids or a quantity
INTEGER = re.compile(r"([-+]?\d+)(\.0+)?", re.ASCII)
# Any notation, with a currency or a percent sign.
QUANTITY = re.compile(r"[-+]?[$€£¥]? ?[-+]?[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)? ?[%$€£¥]?", re.ASCII)
NUMBER_TEMPLATE = r"[-+]?(?:(?:[1-9]\d{0,2}(?:[GROUP' ]\d{3})+|\d+)(?:[POINT]\d*)?|[POINT]\d+)(?:[eE][-+]?\d+)?"
NOTATIONS = {
    point: re.compile(NUMBER_TEMPLATE.replace("GROUP", group).replace("POINT", point), re.ASCII)
    for point, group in (".,", ",.")
}
LABEL_SEPARATORS = ",;|#+/ "
# How data sets and spreadsheets mark an example that has no label.
UNLABELED_MARKERS = frozenset(["-1", "-100", "-", "--", "–", "—", "?", "nan", "#n/a"])
LIST_ITEM = r"""'[^'\\]*'|"[^"\\]*"|-?\d+"""
PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{LIST_ITEM})(?:,\s*|\s+|(?=\])))*\]")  # as Python and NumPy print one

type FirstLocations = dict[str, str]  # where each distinct label first appears


def format_label(value: Any, location: str) -> str:
    """Return an empty string for a missing value."""
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{location}: the label is a {type(value).__name__}, where a name or a number is expected.")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | float):
        return str(value).lower().removesuffix(".0")
    return re.sub(r"^\u2212(?=[\d.,])", "-", " ".join(unicodedata.normalize("NFKC", str(value)).split()))


def parse_list_cell(value: Any) -> list[Any] | None:
    """Return the items of a list, or of one that was printed into a cell. Return None for any other value."""
    if isinstance(value, list):
        return value
    if not (isinstance(value, str) and (text := value.strip()).startswith("[")):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if not PRINTED_LIST.fullmatch(text):
        return None
    return [item[1:-1] if item[0] in "'\"" else int(item) for item in re.findall(LIST_ITEM, text)]


def get_class_name(value: Any, class_names: Sequence[str], location: str) -> Any:
    if isinstance(value, int) and value not in range(len(class_names)):
        raise UserError(f"{location}: {value} is not an index into the {len(class_names)} label names.")
    return class_names[value] if isinstance(value, int) else value


def is_regression(labels: FirstLocations) -> bool:
    """Decide `task.type=auto` for a column that has one label in each row."""
    quantities = [label for label in labels if QUANTITY.fullmatch(label)]
    if len(quantities) <= len(labels) / 2:
        return False
    if all(map(INTEGER.fullmatch, quantities)):
        if len(quantities) > MAX_INTEGER_CLASSES:
            raise UserError(
                f"The labels are {len(quantities)} distinct integers. Set task.type=classification or regression."
            )
        return False
    joined = [label for label in quantities if re.fullmatch(r"\d+(?:(?:, ?| )\d+)+", label)]
    if joined and not any("." in label or "-" in label for label in quantities):
        raise UserError(
            f"{labels[joined[0]]}: '{joined[0]}' may be one number or several labels. Set task.type=regression, "
            f"or task.label_separator='{',' if ',' in joined[0] else ' '}'."
        )
    return True


def parse_targets(labels: FirstLocations) -> dict[str, float]:
    """All numbers must have one notation: a decimal point or a decimal comma, with optional thousands separators."""
    invalid = {point: [label for label in labels if not number.fullmatch(label)] for point, number in NOTATIONS.items()}
    point = min(invalid, key=lambda point: len(invalid[point]))
    if invalid[point]:
        label = invalid[point][0]
        raise UserError(f"{labels[label]}: '{label}' is not a number like -1234{point}5. Fix it, or set task.type.")
    if not any(invalid.values()) and (label := next((label for label in labels if "," in label), "")):
        raise UserError(f"{labels[label]}: '{label}' may have a thousands separator. Write numbers as 1234.5.")
    targets = {label: float(re.sub(rf"[^-+\deE{point}]", "", label).replace(point, ".")) for label in labels}
    if label := next((label for label, target in targets.items() if abs(target) >= 1e30), ""):
        raise UserError(f"{labels[label]}: '{label}' exceeds the limit of 1e30. Scale the targets.")
    return targets


def list_classes(labels: FirstLocations, is_categorical: bool) -> list[str]:
    """`is_categorical` states that the labels are names, even if they look like numbers or lists."""
    if len(labels) > MAX_CLASSES:
        raise UserError(
            f"The labels have {len(labels):,} classes, and the limit is {MAX_CLASSES:,}. Check task.label_column."
        )
    _reject_unlabeled_markers(labels)
    _reject_joined_labels(labels, is_categorical)
    if all(map(INTEGER.fullmatch, labels)):
        # A column of integers with a gap is exported as 1.0, 2.0.
        integers = {re.sub(r"\.0+$", "", label) for label in labels}
        distinct_labels = labels if is_categorical else {label.removesuffix(".0") for label in labels}
        if len(integers) == len(distinct_labels) and not any(label.endswith(".00") for label in labels):
            return sorted(integers, key=lambda label: (float(label), label))
    spellings: dict[str, str] = {}
    for label, location in labels.items():
        key = _fold_case(label) if is_categorical else _fold_label(label)
        if (other := spellings.setdefault(key, label)) != label:
            raise UserError(
                f"{location}: the label '{label}' differs from '{other}' only in case, a final period or zeros. Spell "
                "them alike, or list the classes in task.labels."
            )
    return sorted(labels, key=str.casefold)


def map_classes(labels: FirstLocations, classes: Sequence[str]) -> dict[str, int | None]:
    """Return each label's index, or None if it marks an unlabeled example. An exact match has priority."""
    exact_indices = {name: index for index, name in enumerate(classes)}
    folded_classes = list(map(_fold_label, classes))
    indices: dict[str, int | None] = {}
    for label, location in labels.items():
        if label in exact_indices:
            indices[label] = exact_indices[label]
        elif folded_classes.count(folded := _fold_label(label)) == 1:
            indices[label] = folded_classes.index(folded)
        elif folded in UNLABELED_MARKERS:
            indices[label] = None
        else:
            known = ", ".join(classes[:20])
            raise UserError(f"{location}: '{label}' is not one of the classes {known}. Fix it, or set task.labels.")
    return indices


def resolve_label_ids(labels: Collection[str], names: Sequence[str] | None) -> dict[str, str]:
    """Return the name of each label, if all are indices into `names` and none is itself a name."""
    if names and all(label.isdecimal() and int(label) < len(names) and label not in names for label in labels):
        return {label: names[int(label)] for label in labels}
    return {}


def _reject_unlabeled_markers(labels: FirstLocations) -> None:
    folded = {_fold_label(label): label for label in labels}
    markers = UNLABELED_MARKERS.intersection(folded) - ({"-"} if "+" in labels else set())
    if "0" not in folded or "-2" in folded:  # class ids start at 0, and a scale that has -2 also has -1
        markers -= {"-1"} if all(map(INTEGER.fullmatch, labels)) else set()
    if markers:
        label = folded[min(markers)]
        others = ",".join(sorted(labels.keys() - {label})[:20])
        raise UserError(
            f"{labels[label]}: '{label}' may be a class, or mark an unlabeled example. Set task.labels=[{others}] to "
            f"skip such rows, or task.labels=[{label},{others}] to keep the class."
        )


def _reject_joined_labels(labels: FirstLocations, is_categorical: bool) -> None:
    """Labels are joined if they appear in two orders or, unless `is_categorical`, if each part also appears alone."""
    for separator in LABEL_SEPARATORS:
        spellings: dict[frozenset[str], str] = {}
        for label in (label for label in labels if separator in label):
            parts = frozenset(part.strip() for part in label.split(separator))
            if spellings.setdefault(parts, label) != label or (parts <= labels.keys() and not is_categorical):
                raise UserError(
                    f"{labels[label]}: '{label}' may be several joined labels. Set task.label_separator='{separator}' "
                    "for a multi-label task, or list the classes in task.labels."
                )


def _fold_case(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def _fold_label(label: str) -> str:
    return match[1] if (match := INTEGER.fullmatch(label)) else _fold_case(label)
