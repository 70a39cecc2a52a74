"""The embedded engine for registered model families: schedule, run, postprocess."""

from concurrent.futures import Future
from functools import partial

import torch

from levsgl.engine.base import CacheScope, ReleasePin, Tokens
from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.exit_slots import find_exit_slots
from levsgl.engine.embedded.model_runner import ModelRunner
from levsgl.engine.embedded.radix_cache import RadixCache, RadixTreeNode
from levsgl.engine.embedded.scheduler import ScheduledStep, Scheduler
from levsgl.engine.embedded.scoring_request import ScoringRequest
from levsgl.engine.embedded.worker import WorkerEngine
from levsgl.protocol.layer_output import LayerOutput
from levsgl.protocol.trace import CacheNode


class TreeEngine(WorkerEngine):
    def __init__(self, runner: ModelRunner, config: EngineConfig, numerics: str) -> None:
        graphs = ", CUDA graphs" if runner.graph_runner else ""
        self.description = f"embedded ({numerics}{graphs}, cache of {config.slot_count:,} tokens)"
        self.numerics = numerics
        self.max_prompt_length = config.max_prompt_length
        self.efforts = ("high", "low", "auto")
        self.can_resume = runner.can_resume
        self.layer_count = config.layer_count
        self.pin_capacity = config.pin_capacity
        self.runner = runner
        self.cache = RadixCache(config.slot_count)
        self.scheduler = Scheduler(config, self.cache)
        super().__init__(runner.model.longrope_threshold)

    def pin(self, tokens: Tokens, scope: CacheScope) -> Future[ReleasePin]:
        return self._submit_pin(tokens, scope)

    def get_cache_nodes(self) -> list[CacheNode]:
        """Return the cache's nodes as they are between two steps, parents first."""
        future: Future[list[CacheNode]] = Future()

        def copy_nodes() -> None:
            nodes, pinned_nodes = list(self.cache.iter_nodes()), self.cache.get_pinned_nodes()
            indices: dict[RadixTreeNode | None, int] = {node: i for i, node in enumerate(nodes)}
            future.set_result(
                [CacheNode(indices.get(n.parent), n.tokens, n in pinned_nodes) for n in nodes]
            )

        return future.result() if self._post_action(copy_nodes) else []

    def _run_step(self, requests: list[ScoringRequest]) -> None:
        if not (step := self.scheduler.schedule(requests)):
            return
        try:
            outputs = self._run_model(step)
        except Exception as error:
            self.scheduler.abort(step, error)
            return
        for request in self.scheduler.postprocess(step, outputs):
            if not request.is_pin:
                request.return_output()
            elif node := request.last_node:
                release_callback = partial(self._post_action, partial(self._release_pin, node))
                if request.set_result(release_callback):
                    self.cache.add_pin(node)

    def _run_model(self, step: ScheduledStep) -> list[LayerOutput]:
        runner, scope = self.runner, step.scope
        if batch := step.forward_batch:
            exit_slots = None
            if scope.effort == "auto" and runner.can_resume:
                exit_slots = find_exit_slots(self.cache, batch, {r.scope for r in step.requests})
            runner.prefill(batch, step.layer_count, scope, exit_slots)
        prompts = [request.prompts[index] for request, index, _ in step.readouts]
        for (request, index, node), prompt in zip(step.readouts, prompts, strict=True):
            if scope.captured_depths and prompt.return_hidden_state:
                outputs = runner.compute_captured_outputs(prompt, node)
                request.output.captured_outputs[index] = dict(
                    zip(scope.captured_depths, outputs, strict=True)
                )
        slots = [readout.node.slots.item(-1) for readout in step.readouts]
        return runner.compute_outputs(prompts, slots, step.layer_count)

    def _release_pin(self, node: RadixTreeNode) -> None:
        self.cache.release_pin(node)

    def _release_request(self, request: ScoringRequest) -> None:
        self.scheduler.release_last_node(request)

    def _release_model(self) -> None:
        del self.runner, self.scheduler, self.cache
        torch.cuda.empty_cache()
