"""The engine for a model whose cache cannot be forked: one whole forward pass for each prompt."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from levsgl.engine.base import ScoringPrompt
from levsgl.engine.embedded.scoring_request import ScoringRequest
from levsgl.engine.embedded.worker import WorkerEngine
from levsgl.protocol.layer_output import LayerOutput


@contextmanager
def capture_hidden_states(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Yield a list that receives the input of the model's LM head at each row's last position."""
    hidden_states: list[Tensor] = []
    with model.get_output_embeddings().register_forward_hook(
        lambda _, args, __: hidden_states.extend(args[0][:, -1])
    ):
        yield hidden_states


def build_layer_output(logits: Tensor, hidden_state: Tensor, prompt: ScoringPrompt) -> LayerOutput:
    """Return the output of `prompt`, from its `logits` over the vocabulary."""
    label_logits = logits[list(prompt.label_token_ids)].float()
    normalizing_logits = logits.float() if prompt.normalize_over_vocabulary else label_logits
    return LayerOutput(
        (label_logits - normalizing_logits.logsumexp(-1)).tolist(),
        hidden_state.half().cpu().numpy().copy() if prompt.return_hidden_state else None,
    )


class PlainEngine(WorkerEngine):
    def __init__(self, model: PreTrainedModel, max_model_length: int, numerics: str) -> None:
        model_type = model.config.get_text_config().model_type
        self.description = f"embedded ({numerics}, no prefix sharing for {model_type})"
        self.numerics = numerics
        self.max_prompt_length = max_model_length
        self._model = model
        super().__init__()

    @torch.inference_mode()
    def _run_step(self, requests: list[ScoringRequest]) -> None:
        requests.append(request := requests.pop(0))
        index = request.pending_indices.popleft()
        prompt = request.prompts[index]
        try:
            input_ids = torch.tensor([prompt.prefix + prompt.suffix], device=self._model.device)
            with capture_hidden_states(self._model) as hidden_states:
                logits = self._model(input_ids, use_cache=False, logits_to_keep=1).logits[0, -1]
        except Exception as error:
            request.set_error(error)
            return
        request.record_output(index, build_layer_output(logits, hidden_states[0], prompt))
        request.output.computed_token_counts[index] = prompt.length
        if not request.pending_indices:
            request.return_output()

    def _release_request(self, request: ScoringRequest) -> None:
        pass

    def _release_model(self) -> None:
        del self._model
        torch.cuda.empty_cache()
