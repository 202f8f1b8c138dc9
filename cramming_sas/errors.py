"""Exceptions that the command line reports without a traceback."""

import difflib
from collections.abc import Iterable

MAX_LISTED_CHOICES = 20


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""


class CorruptFileError(UserError):
    """A stored file cannot be parsed, or has the wrong format."""


class OfflineError(UserError):
    """Something is not cached, and the Hub is unreachable. Its two arguments are the cause and the remedy."""

    def __str__(self) -> str:
        return "\n".join(self.args)


class Diverged(UserError):
    """Training diverged, and a rollback did not recover it."""


class Interrupted(Exception):
    """A signal stopped the command. Running it again resumes it."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> UserError:
    """List the valid names if there are few and none is close to `name`. Otherwise suggest the nearest."""
    choices = list(known_names)
    can_list_choices = len(choices) <= MAX_LISTED_CHOICES
    count = 1 if can_list_choices else 3
    cutoff = 0.6 if can_list_choices else 0.0
    nearest = [choice for choice in choices if choice.endswith(f".{name}")]
    if nearest := nearest or difflib.get_close_matches(name.lower(), choices, count, cutoff):
        return UserError(f"Unknown {kind} '{name}'. Did you mean {' or '.join(map(repr, nearest))}?")
    return UserError(f"Unknown {kind} '{name}'. Choose from: {', '.join(choices)}.")


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message, or the type's name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
