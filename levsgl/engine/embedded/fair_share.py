"""Divides steps among cache partitions, so that one caller's long work delays another's little.

A step cannot be interrupted. So while a partition with short requests is active, the others'
steps are about as short as those requests.
"""

import time
from collections.abc import Mapping

_ACTIVITY_WINDOW_SECONDS = 10.0
_MIN_BUDGET_FRACTION = 1 / 16
# Attention over this many tokens takes about as long as the rest of a small model.
_CONTEXT_LENGTH_PER_COST = 2048


class FairShare:
    def __init__(self) -> None:
        self._recent_demands: dict[str, tuple[float, int]] = {}
        """For each partition, when it last had work, and its most pending tokens in that period."""
        self._previous_salts: set[str] = set()
        self._skipped_salts: set[str] = set()

    def forget_partition(self, salt: str) -> None:
        """Reserve nothing for `salt`, such as after a health check that was wholly cached."""
        self._recent_demands.pop(salt, None)
        self._previous_salts.discard(salt)

    def allocate_budgets(
        self, demands: Mapping[str, int], context_lengths: Mapping[str, int], max_tokens: int
    ) -> dict[str, int]:
        """Return the token budget of each partition that runs next.

        `demands` are their pending token counts, and `context_lengths` their longest prompts.
        """
        now = time.monotonic()
        recent_demands = self._recent_demands = {
            salt: entry
            for salt, entry in self._recent_demands.items()
            if salt in demands or now - entry[0] < _ACTIVITY_WINDOW_SECONDS
        }
        for salt, demand in demands.items():
            peak_demand = recent_demands[salt][1] if salt in self._previous_salts else 0
            recent_demands[salt] = now, max(demand, peak_demand)
        self._previous_salts = set(demands)
        peaks = {salt: demand for salt, (_, demand) in recent_demands.items()}
        budget = max(int(max_tokens * _MIN_BUDGET_FRACTION), min(peaks.values()), 1)
        if len(peaks) == 1 or budget >= max_tokens:
            return dict.fromkeys(demands, max(1, max_tokens // len(demands)))
        short_salts = {salt for salt in demands if peaks[salt] <= 2 * budget}
        # A partition with long work skips at most one step in a row.
        salts = (
            short_salts | (self._skipped_salts & demands.keys()) if short_salts else set(demands)
        )
        self._skipped_salts = demands.keys() - salts
        budgets = {
            salt: 2 * budget
            if salt in short_salts
            else budget // (1 + context_lengths[salt] // _CONTEXT_LENGTH_PER_COST)
            for salt in salts
        }
        return {salt: max(1, min(x, max_tokens // len(salts))) for salt, x in budgets.items()}
