"""The predictor's rules."""

import enum


class Rule(enum.IntEnum):
    """The rule that decided a prediction, in the order that they are tried. Each equals its number."""

    OFF = 0
    """Compaction is off, `no_compact` is in force, a capture is open, or there is no request."""
    LITTLE_RESERVED = 1
    """Peak reserved is under its threshold."""
    LITTLE_ALLOCATED = 2
    """Allocated is under its threshold."""
    ONE_SPAN_SUFFICES = 3
    """The largest free span exceeds the total requested."""
    LARGEST_SPANS_FALL_SHORT = 4
    """The N largest free spans, for N requests, fall short of the total."""
    SIMULATED = 5
    """The batch was simulated."""
    UNDECIDED = 6
    """Nothing says that the batch will not fit."""
