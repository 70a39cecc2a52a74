"""Schedules requests onto the radix cache, a bounded number of tokens at each step.

All sharing comes from the tree. Prompts with a common prefix walk the same nodes, whether they
are one caller's or several, and whether the nodes are cached or pending in this very step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from levsgl.engine.base import CacheScope
from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.fair_share import FairShare
from levsgl.engine.embedded.forward_batch import ForwardBatch
from levsgl.engine.embedded.radix_cache import RadixCache, RadixTreeNode
from levsgl.engine.embedded.scoring_request import ScoringRequest, group_by_partition
from levsgl.errors import LevsglError, QuotaError, TooManyTokensError
from levsgl.protocol.layer_output import LayerOutput

# The oldest request gets this fraction of each step, so that short ones cannot starve it.
_OLDEST_REQUEST_FRACTION = 0.25
# Reading a cached prompt runs one MLP, so a step's readouts are bounded too.
_READOUTS_PER_TOKEN = 8


class LogprobReadout(NamedTuple):
    """A prompt whose last token is that of `node`, and is in its slot once the step has run."""

    request: ScoringRequest
    prompt_index: int
    node: RadixTreeNode


@dataclass
class ScheduledStep:
    requests: list[ScoringRequest]
    scope: CacheScope
    """That of its requests, apart from their `cache_salt`."""
    layer_count: int
    token_budget: int
    """The tokens that can still be added."""
    max_readout_count: int = 0
    last_nodes: list[RadixTreeNode] = field(default_factory=list)
    readouts: list[LogprobReadout] = field(default_factory=list)
    forward_batch: ForwardBatch | None = None
    """None if every token was cached."""


class Scheduler:
    def __init__(self, config: EngineConfig, cache: RadixCache) -> None:
        self.config = config
        self._cache = cache
        self._fair_share = FairShare()

    def schedule(self, requests: Sequence[ScoringRequest]) -> ScheduledStep | None:
        """Allocate the next tokens of `requests`, given oldest first. None if none can run."""
        admitted_requests = self._admit_requests(requests)
        # After admission, whose look-ups must not shield a waiting request from eviction.
        self._cache.advance_clock()
        if not admitted_requests:
            return None
        max_tokens = self.config.max_batched_tokens
        scope = admitted_requests[0].scope
        exit_depth = scope.exit_depth if scope.effort == "low" else None
        layer_count = exit_depth or self.config.layer_count
        step = ScheduledStep(admitted_requests, scope, layer_count, max_tokens)
        partitions = group_by_partition(admitted_requests)
        demands = {
            salt: sum(max(1, request.remaining_token_count) for request in partition)
            for salt, partition in partitions.items()
        }
        context_lengths = {
            salt: max(request.max_prompt_length for request in partition)
            for salt, partition in partitions.items()
        }
        budgets = self._fair_share.allocate_budgets(demands, context_lengths, max_tokens)
        for salt, budget in budgets.items():
            initial_budget = step.token_budget
            self._advance_partition(partitions[salt], step, min(budget, initial_budget))
            if step.token_budget == initial_budget:
                self._fair_share.forget_partition(salt)
        if step.last_nodes:
            step.forward_batch = ForwardBatch(step.last_nodes)
        return step

    def _advance_partition(
        self, requests: Sequence[ScoringRequest], step: ScheduledStep, token_budget: int
    ) -> None:
        reserved_count = step.token_budget - token_budget
        step.max_readout_count = len(step.readouts) + _READOUTS_PER_TOKEN * token_budget
        if len(requests) > 1:
            self._advance_request(requests[0], step, int(token_budget * _OLDEST_REQUEST_FRACTION))
        for request in sorted(requests, key=lambda request: request.remaining_token_count):
            self._advance_request(request, step, step.token_budget - reserved_count)

    def postprocess(
        self, step: ScheduledStep, outputs: Sequence[LayerOutput]
    ) -> list[ScoringRequest]:
        """Record the `outputs` of `step.readouts`, and return the requests that are complete."""
        for node in step.forward_batch.pending_nodes if step.forward_batch else ():
            node.is_prefill_pending = False
        for (request, index, _), output in zip(step.readouts, outputs, strict=True):
            request.record_output(index, output)
        return [request for request in step.requests if not request.pending_indices]

    def abort(self, step: ScheduledStep, error: Exception) -> None:
        """Remove the uncomputed nodes of `step`, and fail its requests with `error`."""
        for node in reversed(step.forward_batch.pending_nodes) if step.forward_batch else ():
            self._cache.remove_leaf(node)
        for request in step.requests:
            request.set_error(error)

    def release_last_node(self, request: ScoringRequest) -> None:
        if request.last_node:
            self._cache.release_reference(request.last_node)
            request.last_node = None

    def _admit_requests(self, requests: Sequence[ScoringRequest]) -> list[ScoringRequest]:
        """Return requests whose longest prompts fit in the cache together, oldest first."""
        pinned_nodes = self._cache.get_pinned_nodes()
        unpinned_count = self._cache.slot_count - sum(len(node.tokens) for node in pinned_nodes)
        admitted_requests, available_count = [], unpinned_count
        for request in self._sort_for_admission(requests):
            required_count, reserved_count = request.max_prompt_length, 0
            if request.is_pin or required_count > available_count:
                required_count = self._count_unpinned_tokens(request)
            if request.is_pin:
                reserved_count = self._cache.slot_count - self.config.pin_capacity
            if required_count + reserved_count > unpinned_count:
                request.set_error(self._build_capacity_error(request, required_count))
            elif required_count + reserved_count <= available_count:
                available_count -= required_count
                admitted_requests.append(request)
            else:
                self.release_last_node(request)
        # One step runs one layer count, so the efforts alternate.
        requests_by_scope: dict[CacheScope, list[ScoringRequest]] = {}
        for request in filter(set(admitted_requests).__contains__, requests):
            requests_by_scope.setdefault(request.scope._replace(cache_salt=""), []).append(request)
        scopes = sorted(requests_by_scope, key=str)
        return requests_by_scope[scopes[self._cache.clock % len(scopes)]] if scopes else []

    def _sort_for_admission(self, requests: Sequence[ScoringRequest]) -> list[ScoringRequest]:
        """Return the oldest request of each partition, and then the others, shortest first."""
        oldest_requests = [partition[0] for partition in group_by_partition(requests).values()]
        other_requests = set(requests).difference(oldest_requests)
        if self._cache.clock % 2:  # If two partitions do not fit together, each gets steps.
            oldest_requests.sort(key=lambda request: request.max_prompt_length)
        return oldest_requests + sorted(
            filter(other_requests.__contains__, requests), key=lambda x: x.max_prompt_length
        )

    def _count_unpinned_tokens(self, request: ScoringRequest) -> int:
        """Return the most tokens that one prompt of `request` needs beyond the pinned ones."""
        if not self._cache.get_pinned_nodes():
            return request.max_prompt_length
        keys = [(id(prompt.prefix), request.is_long_context(prompt)) for prompt in request.prompts]
        matches = {
            key: self._cache.match_prefix(self._cache.get_root(request.scope, key[1]), p.prefix)
            for key, p in dict(zip(keys, request.prompts, strict=True)).items()
        }
        # After matching, which can split a pinned node.
        pinned_nodes = self._cache.get_pinned_nodes()
        pinned_lengths = {
            key: next((node.end_position for node in match.iter_path() if node in pinned_nodes), 0)
            for key, match in matches.items()
        }
        return max(p.length - pinned_lengths[k] for k, p in zip(keys, request.prompts, strict=True))

    def _build_capacity_error(self, request: ScoringRequest, required_count: int) -> LevsglError:
        # The pinned token count is omitted: the pins may be another caller's.
        error_suffix = (
            f"the cache's {self._cache.slot_count:,} tokens; release a pin or raise cache_gib"
        )
        if request.is_pin:
            return QuotaError(
                f"cannot pin {required_count:,} more tokens: "
                f"pins may take {self.config.pin_capacity:,} of {error_suffix}"
            )
        return TooManyTokensError(
            f"a prompt needs {required_count:,} tokens, more than pins leave of {error_suffix}"
        )

    def _advance_request(
        self, request: ScoringRequest, step: ScheduledStep, token_budget: int
    ) -> None:
        """Insert the next prompts of `request` into the cache, up to `token_budget` new tokens."""
        cache, initial_budget = self._cache, token_budget
        prefix, is_long_context, node = None, False, None
        while request.pending_indices and len(step.readouts) < step.max_readout_count:
            index = request.pending_indices[0]
            prompt = request.prompts[index]
            new_count = 0
            if prompt.prefix is not prefix or request.is_long_context(prompt) != is_long_context:
                self.release_last_node(request)
                prefix, is_long_context = prompt.prefix, request.is_long_context(prompt)
                root = cache.get_root(request.scope, is_long_context)
                prefix_node, new_count = cache.insert(root, prefix, token_budget)
            node = prefix_node
            if node.end_position == len(prefix):
                node, suffix_count = cache.insert(node, prompt.suffix, token_budget - new_count)
                new_count += suffix_count
            if node.is_prefill_pending:
                step.last_nodes.append(node)
            token_budget -= new_count
            request.output.computed_token_counts[index] += new_count
            if node.end_position < len(prefix) + len(prompt.suffix):
                break
            request.pending_indices.popleft()
            if prompt.label_token_ids:
                step.readouts.append(LogprobReadout(request, index, node))
        if node:
            request.last_node = node
            cache.add_reference(node)
        step.token_budget -= initial_budget - token_budget
        request.remaining_token_count -= initial_budget - token_budget
