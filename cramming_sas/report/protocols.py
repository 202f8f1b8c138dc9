"""What the table and the report need to know about each value of `glue.protocol`."""

from typing import NamedTuple

from .flags import ResultFlag


class Protocol(NamedTuple):
    """Scores compare only within one protocol."""

    name: str
    label_suffix: str
    flag: ResultFlag | None
    weights_tasks_equally: bool  # otherwise each validation split counts once, and so MNLI twice
    glue_definition: str


CRAMMING = Protocol("cramming", "", None, False, "GLUE is the mean of the nine scores.")
TUNED = Protocol("tuned", ", tuned", ResultFlag.TUNED, True, "In a tuned row, GLUE is the mean of the eight tasks.")
PROTOCOLS = {protocol.name: protocol for protocol in (CRAMMING, TUNED)}
