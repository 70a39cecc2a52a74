"""Records and blocks the embedded engine's forward passes, so that tests need no clock."""

import threading
from dataclasses import replace

import levsgl
from levsgl.engine.embedded.recurrent_state_cache import RecurrentStateCache


def load_with_slot_count(model_directory, slot_count):
    """Return a decider on the CPU whose radix cache holds `slot_count` tokens."""
    options = {"calibration": False, "device": "cpu"}
    with levsgl.load(model_directory, **options) as decider:
        slot_bytes = decider.engine.runner.model.slot_bytes
    return levsgl.load(model_directory, cache_gib=slot_count * slot_bytes / 2**30, **options)


def override_engine_config(decider, **config_overrides):
    """Replace fields of an idle engine's `EngineConfig`. Cached recurrent states are dropped."""
    engine = decider.engine
    engine.scheduler.config = config = replace(engine.scheduler.config, **config_overrides)
    engine.runner.config, engine.runner.state_cache = config, RecurrentStateCache(config)


class StepController:
    def __init__(self, decider):
        self.step_token_counts = []
        self.step_started = threading.Semaphore(0)
        self._permits = None
        self._engine = decider.engine
        runner = decider.engine.runner
        prefill = runner.prefill

        def record_prefill(batch, *arguments):
            self.step_token_counts.append(batch.token_count)
            if permits := self._permits:
                self.step_started.release()
                permits.acquire(timeout=60)
            prefill(batch, *arguments)

        runner.prefill = record_prefill

    def block_steps(self):
        self._permits = threading.Semaphore(0)

    def unblock_steps(self):
        permits, self._permits = self._permits, None
        permits.release(1000)

    @property
    def queued_action_count(self):
        return len(self._engine._pending_actions)

    @property
    def active_requests(self):
        return [request for request in self._engine._requests if not request.future.done()]
