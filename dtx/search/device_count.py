"""Finds the fewest devices on which some plan meets the limits on weights and memory."""

import math
from collections.abc import Callable, Sequence

from dtx import bounds
from dtx.errors import InputError, NothingFits
from dtx.search.capacities import fullness
from dtx.search.comparison import Comparison, Contender
from dtx.search.deadline import Deadline
from dtx.spec import CAPACITIES, Spec
from dtx.text import size_text

# If twice the devices save less than this share of the fullest one's bytes, no number will do.
_LEAST_GAIN = 0.05


def fewest_devices(
    comparison: Comparison,
    variants_for: Callable[[int], Sequence[Spec]],
    one_device: Contender,
    deadline: Deadline,
) -> int:
    """The count, or else the one that came nearest. What fits some is taken to fit more too.

    It starts from the count that the weights alone need, raises that until a plan fits, and then
    bisects.
    """

    def is_possible(count: int) -> bool:
        """Whether the axes that the pins use can share this many devices."""
        try:
            return bool(variants_for(count))
        except InputError:
            return False

    def least_fullness(count: int) -> float:
        """Searches until a plan fits. Returns the largest share of a limit that the best takes."""
        comparison.search(variants_for(count), until_one_fits=True)
        plans = [contender.attempt.plan for contender in comparison.on_devices(count)]
        shares = (max(fullness(plan, name) for name in CAPACITIES) for plan in plans)
        return min(shares, default=math.inf)

    def possible_from(least: int) -> int | None:
        return next(filter(is_possible, range(least, bounds.MAX_DEVICES + 1)), None)

    least = _least_for_weights(one_device)
    count = possible_from(least) or 1
    shares: dict[int, float] = {}
    while (share := least_fullness(count)) > 1:
        shares[count] = share
        least = count + 1
        # Memory is guessed to fall in proportion, but the steps grow even if it falls more slowly.
        proportional = math.ceil(count * min(share, 2))
        following = possible_from(max(proportional, count + len(shares)))
        if following is None or _has_stalled(shares, count) or deadline.has_passed():
            return min(shares, key=lambda tried: shares[tried])
        count = following

    untried = list(filter(is_possible, range(least, count)))
    while untried and not deadline.has_passed():
        middle = (len(untried) - 1) // 2
        if least_fullness(untried[middle]) <= 1:
            count, untried = untried[middle], untried[:middle]
        else:
            untried = untried[middle + 1 :]
    return count


def _least_for_weights(one_device: Contender) -> int:
    """No fewer devices can hold the weights. Raises NothingFits if no mesh has that many."""
    weights = one_device.attempt.plan.most_weights()
    capacity = min(limit.value[0] for limit in one_device.spec.limits.capacities.values())
    count = max(math.ceil(weights / max(capacity, 1)), 1)
    if count > bounds.MAX_DEVICES:
        raise NothingFits(
            f"the model has {size_text(weights)} of weights, which need {count:,} devices of "
            f"{size_text(capacity)}. A mesh may have {bounds.MAX_DEVICES:,}. Raise the limit."
        )
    return count


def _has_stalled(shares: dict[int, float], count: int) -> bool:
    """Whether half as many devices, or fewer, came about as near to the limits."""
    earlier = [share for tried, share in shares.items() if 2 * tried <= count and tried > 1]
    return bool(earlier) and shares[count] >= min(earlier) * (1 - _LEAST_GAIN)
