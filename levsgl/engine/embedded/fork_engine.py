"""The embedded engine for other causal models: compute a prefix once, then fork its cache."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch

from levsgl.engine.base import (
    CacheScope,
    ReleasePin,
    ScoringPrompt,
    Tokens,
    get_common_prefix_length,
)
from levsgl.engine.embedded.fork_runner import ForkRunner, ModelState
from levsgl.engine.embedded.plain_engine import build_layer_output, capture_hidden_states
from levsgl.engine.embedded.prefix_cache import PrefixCache, PrefixEntry
from levsgl.engine.embedded.scoring_request import ScoringRequest, group_by_partition
from levsgl.engine.embedded.worker import WorkerEngine
from levsgl.errors import QuotaError

_MAX_BRANCH_COUNT = 64
# Fractions of the cache's capacity. Each branch of a step holds a copy of its prefix's state.
_MAX_PINNED_FRACTION, _MAX_BRANCH_FRACTION = 0.75, 0.25
# The suffixes' common start gets a step of its own if that saves this much of a request's tokens.
_MIN_SAVED_TOKEN_FRACTION = 0.03


@dataclass(slots=True)
class _Fork:
    """The next prompts of a request that have one prefix, whose state has been computed."""

    prompt_count: int
    """How many of them are still to be read."""
    state: ModelState
    """After the prefix, and possibly after tokens with which all their suffixes start."""
    branch_state: ModelState | None = None
    """Within the next prompt's suffix, if that takes several steps."""


class ForkEngine(WorkerEngine):
    def __init__(
        self,
        runner: ForkRunner,
        *,
        max_model_length: int,
        max_batched_tokens: int,
        cache_bytes: int,
        numerics: str,
    ) -> None:
        self.description = f"embedded ({numerics}, forked cache of {cache_bytes / 2**30:.2g} GiB)"
        self.numerics = numerics
        self.max_prompt_length = max_model_length
        self.max_batched_tokens = max_batched_tokens
        self.runner = runner
        self.cache = PrefixCache(cache_bytes, runner.estimate_state_bytes)
        self._max_pinned_bytes = int(cache_bytes * _MAX_PINNED_FRACTION)
        if runner.token_bytes:
            self.pin_capacity = self._max_pinned_bytes // runner.token_bytes
        self._pins: list[PrefixEntry] = []
        self._referenced_entries: dict[ScoringRequest, PrefixEntry] = {}
        self._forks: dict[ScoringRequest, _Fork] = {}
        self._step_count = 0
        super().__init__(runner.longrope_threshold)

    def pin(self, tokens: Tokens, scope: CacheScope) -> Future[ReleasePin]:
        return self._submit_pin(tokens, scope)

    def _run_step(self, requests: list[ScoringRequest]) -> None:
        # Partitions alternate, and so do the requests within each.
        partitions = list(group_by_partition(self._admit_requests(requests)).values())
        self._step_count += 1
        turn_count, partition_index = divmod(self._step_count, len(partitions))
        request = partitions[partition_index][turn_count % len(partitions[partition_index])]
        try:
            if fork := self._forks.get(request):
                self._advance_branches(request, fork)
            else:
                self._advance_prefix(request)
        except Exception as error:
            request.set_error(error)
        self.cache.evict_excess()

    def _admit_requests(self, requests: list[ScoringRequest]) -> list[ScoringRequest]:
        """Return the oldest request, and the next ones whose states fit in the cache beside it."""
        available_bytes = self.cache.capacity_bytes - self._count_bytes(set(self._pins))
        admitted_requests: list[ScoringRequest] = []
        for request in requests:
            required_bytes = self.runner.estimate_state_bytes(request.max_prompt_length)
            if required_bytes <= available_bytes or not admitted_requests:
                available_bytes -= required_bytes
                admitted_requests.append(request)
            else:
                self._release_states(request)
        return admitted_requests

    def _advance_prefix(self, request: ScoringRequest) -> None:
        """Compute one chunk of the next prompt's prefix, or if it is cached, pin or fork it."""
        index = request.pending_indices[0]
        prompt = request.prompts[index]
        prefix = prompt.prefix if request.is_pin else _split_prompt(prompt)[0]
        entry = self.cache.match_prefix(request.scope, prefix, request.is_long_context(prompt))
        self._release_states(request)
        if request.is_pin:
            self._check_pin_quota(prefix, entry)
        if chunk := prefix[len(entry.tokens) :][: self.max_batched_tokens]:
            tokens, state = entry.tokens + chunk, self.runner.extend(entry.state, chunk)
            request.output.computed_token_counts[index] += len(chunk)
            parent, entry = entry, PrefixEntry(request.scope, tokens, state, tokens != prefix)
            self.cache.insert(entry, parent)
        entry.ref_count += 1
        self._referenced_entries[request] = entry
        if chunk:
            return
        entry.is_partial = False
        if not request.is_pin:
            self._start_fork(request, entry)
        elif request.set_result(partial(self._post_action, partial(self._release_pin, entry))):
            entry.ref_count += 1
            self._pins.append(entry)

    def _start_fork(self, request: ScoringRequest, entry: PrefixEntry) -> None:
        suffixes = []
        for index in request.pending_indices:
            prefix, suffix = _split_prompt(prompt := request.prompts[index])
            is_long_context = request.is_long_context(prompt)
            if (prefix, is_long_context) != (entry.tokens, entry.state.is_long_context):
                break
            suffixes.append(suffix)
        fork = self._forks[request] = _Fork(len(suffixes), entry.state)
        # Every branch keeps at least the token whose logits are read.
        common_length = min(
            get_common_prefix_length(min(suffixes), max(suffixes)),
            min(map(len, suffixes)) - 1,
            self.max_batched_tokens,
        )
        saved_token_count = common_length * (len(suffixes) - 1)
        token_count = len(entry.tokens) + sum(map(len, suffixes))
        if saved_token_count > _MIN_SAVED_TOKEN_FRACTION * token_count:
            fork.state = self.runner.extend(entry.state, suffixes[0][:common_length])
            request.output.computed_token_counts[request.pending_indices[0]] += common_length
        else:
            self._advance_branches(request, fork)

    def _advance_branches(self, request: ScoringRequest, fork: _Fork) -> None:
        """Read the next prompts of `fork`, or compute one chunk of a suffix that is too long."""
        state = fork.branch_state or fork.state
        indices = islice(request.pending_indices, 1 if fork.branch_state else fork.prompt_count)
        branches = self._select_branches((request.prompts[i] for i in indices), state.length)
        if len(branches[0]) > self.max_batched_tokens:
            chunk = branches[0][: self.max_batched_tokens]
            fork.branch_state = self.runner.extend(state, chunk)
            request.output.computed_token_counts[request.pending_indices[0]] += len(chunk)
            return
        with capture_hidden_states(self.runner.model) as hidden_states:
            branch_logits = self.runner.compute_logits(state, branches)
        for tokens, logits, hidden_state in zip(
            branches, branch_logits, hidden_states, strict=True
        ):
            index = request.pending_indices.popleft()
            output = build_layer_output(logits, hidden_state, request.prompts[index])
            request.record_output(index, output)
            request.output.computed_token_counts[index] += len(tokens)
        fork.prompt_count, fork.branch_state = fork.prompt_count - len(branches), None
        if not fork.prompt_count:
            del self._forks[request]
        if not request.pending_indices:
            request.return_output()

    def _select_branches(self, prompts: Iterable[ScoringPrompt], start: int) -> list[Tokens]:
        """Return the tokens from index `start` of the `prompts` that fit in a step, at least 1."""
        max_bytes, padded_length = self.cache.capacity_bytes * _MAX_BRANCH_FRACTION, 0
        branches: list[Tokens] = []
        for branch_count, prompt in enumerate(islice(prompts, _MAX_BRANCH_COUNT), 1):
            padded_length = max(padded_length, prompt.length - start)
            branch_bytes = self.runner.estimate_state_bytes(start + padded_length)
            if branches and (
                branch_count * padded_length > self.max_batched_tokens
                or branch_count * branch_bytes > max_bytes
            ):
                break
            branches.append(_split_prompt(prompt)[1][start - prompt.length :])
        return branches

    def _check_pin_quota(self, tokens: Tokens, match: PrefixEntry) -> None:
        pinned_entries = set(self._pins) - ({match} if match.tokens == tokens else set())
        required_bytes = self.runner.estimate_state_bytes(len(tokens))
        if self._count_bytes(pinned_entries) + required_bytes > self._max_pinned_bytes:
            raise QuotaError(
                f"cannot pin {len(tokens):,} more tokens: pins may take "
                f"{self._max_pinned_bytes / 2**30:.2g} GiB; release a pin or raise cache_gib"
            )

    def _count_bytes(self, entries: set[PrefixEntry]) -> int:
        return sum(self.runner.estimate_state_bytes(len(entry.tokens)) for entry in entries)

    def _release_pin(self, entry: PrefixEntry) -> None:
        self._pins.remove(entry)
        entry.ref_count -= 1

    def _release_states(self, request: ScoringRequest) -> None:
        self._forks.pop(request, None)
        if entry := self._referenced_entries.pop(request, None):
            entry.ref_count -= 1

    def _release_request(self, request: ScoringRequest) -> None:
        self._release_states(request)
        self.cache.evict_excess()

    def _release_model(self) -> None:
        del self.runner, self.cache, self._pins, self._referenced_entries, self._forks
        torch.cuda.empty_cache()


def _split_prompt(prompt: ScoringPrompt) -> tuple[Tokens, Tokens]:
    """Return the prefix and the suffix. The suffix has at least the token whose logits are read."""
    if prompt.suffix:
        return prompt.prefix, prompt.suffix
    return prompt.prefix[:-1], prompt.prefix[-1:]
