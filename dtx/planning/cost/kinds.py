"""The names of the costs. It imports nothing of dtx, so that reading a report stays quick."""

import enum


class Cost(enum.StrEnum):
    """The costs that a report gives for a signature. The values are the report's words for them."""

    MEMORY = "memory"
    WORK = "work"
    TRAFFIC = "traffic"
    COLLECTIVES = "collectives"
