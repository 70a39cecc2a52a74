"""Tiny random models with a real tokenizer, and the plain forward that engines must match."""

import pytest
import torch
import transformers as tf

from tests.support.data import SMALL_MODEL

_BASE_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.15,
}
_DELTA_NET_CONFIG = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
_SLIDING_WINDOW_CONFIG = {
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MOE_CONFIG = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_VISION_CONFIG = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
}
_GEMMA_VISION_CONFIG = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
}
_GEMMA4_CONFIG = (
    _BASE_CONFIG | _SLIDING_WINDOW_CONFIG | {"global_head_dim": 32, "final_logit_softcapping": 2.0}
)
_GEMMA4_EDGE_CONFIG = {
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": _BASE_CONFIG["vocab_size"],
}
_GEMMA4_LARGE_CONFIG = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_GEMMA4_MOE_CONFIG = {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
REQUIRES_INVARIANT_KERNELS = pytest.mark.xfail(
    torch.backends.cpu.get_cpu_capability() != "AVX2",
    reason="only the AVX2 kernels of MKL and oneDNN are known to round alike in every batch size",
)
LONGROPE_THRESHOLD = 100
_LONGROPE_PARAMETERS = {
    "rope_type": "longrope",
    "original_max_position_embeddings": LONGROPE_THRESHOLD,
}
_MODEL_BUILDERS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**_BASE_CONFIG)),
    "mistral": lambda: tf.MistralForCausalLM(tf.MistralConfig(**_BASE_CONFIG, sliding_window=None)),
    "qwen2": lambda: tf.Qwen2ForCausalLM(tf.Qwen2Config(**_BASE_CONFIG)),
    "qwen3": lambda: tf.Qwen3ForCausalLM(tf.Qwen3Config(**_BASE_CONFIG)),
    "qwen3-moe": lambda: tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**_BASE_CONFIG, **_MOE_CONFIG)),
    "qwen3.5": lambda: tf.Qwen3_5ForCausalLM(
        tf.Qwen3_5TextConfig(**_BASE_CONFIG, **_DELTA_NET_CONFIG)
    ),
    "qwen3.5-moe": lambda: tf.Qwen3_5MoeForCausalLM(
        tf.Qwen3_5MoeTextConfig(
            **{k: v for k, v in _BASE_CONFIG.items() if k != "intermediate_size"},
            **_DELTA_NET_CONFIG,
            **_MOE_CONFIG,
        )
    ),
    "qwen3.5-multimodal": lambda: tf.Qwen3_5ForConditionalGeneration(
        tf.Qwen3_5Config(text_config=_BASE_CONFIG | _DELTA_NET_CONFIG, vision_config=_VISION_CONFIG)
    ),
    "mistral-sliding": lambda: tf.MistralForCausalLM(
        tf.MistralConfig(**_BASE_CONFIG, sliding_window=16)
    ),
    "smollm3": lambda: tf.SmolLM3ForCausalLM(tf.SmolLM3Config(**_BASE_CONFIG, **_TOKEN_IDS)),
    "gemma3": lambda: tf.Gemma3ForCausalLM(
        tf.Gemma3TextConfig(**_BASE_CONFIG, **_SLIDING_WINDOW_CONFIG, final_logit_softcapping=2.0)
    ),
    "gemma3-multimodal": lambda: tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(
            text_config=_BASE_CONFIG | _SLIDING_WINDOW_CONFIG | {"final_logit_softcapping": 2.0},
            vision_config=_GEMMA_VISION_CONFIG | {"image_size": 28, "patch_size": 14},
            mm_tokens_per_image=4,
        )
    ),
    "gemma4": lambda: tf.Gemma4ForCausalLM(
        tf.Gemma4TextConfig(**_GEMMA4_CONFIG, **_GEMMA4_EDGE_CONFIG)
    ),
    "gemma4-moe-multimodal": lambda: tf.Gemma4ForConditionalGeneration(
        tf.Gemma4Config(
            text_config=_GEMMA4_CONFIG | _GEMMA4_LARGE_CONFIG | _GEMMA4_MOE_CONFIG,
            vision_config=_GEMMA_VISION_CONFIG
            | {"num_key_value_heads": 2, "position_embedding_size": 16},
        )
    ),
    "gemma4-unified-multimodal": lambda: tf.Gemma4UnifiedForConditionalGeneration(
        tf.Gemma4UnifiedConfig(
            text_config=_GEMMA4_CONFIG | _GEMMA4_LARGE_CONFIG,
            vision_config={"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2},
        )
    ),
    "granite": lambda: tf.GraniteForCausalLM(
        tf.GraniteConfig(
            **_BASE_CONFIG,
            embedding_multiplier=12.0,
            residual_multiplier=0.22,
            attention_multiplier=0.015625,
            logits_scaling=8.0,
        )
    ),
    "olmo2": lambda: tf.Olmo2ForCausalLM(tf.Olmo2Config(**_BASE_CONFIG, **_TOKEN_IDS)),
    "phi": lambda: tf.PhiForCausalLM(tf.PhiConfig(**_BASE_CONFIG)),
    "phi3": lambda: tf.Phi3ForCausalLM(
        tf.Phi3Config(**_BASE_CONFIG, **_TOKEN_IDS, sliding_window=40)
    ),
    "phi3-longrope": lambda: tf.Phi3ForCausalLM(
        tf.Phi3Config(
            **_BASE_CONFIG | {"head_dim": 8},
            **_TOKEN_IDS,
            original_max_position_embeddings=LONGROPE_THRESHOLD,
            rope_parameters=_LONGROPE_PARAMETERS
            | {"partial_rotary_factor": 0.75}
            | _build_factors(3),
        )
    ),
    "llama-dynamic-rope": lambda: tf.LlamaForCausalLM(
        tf.LlamaConfig(**_BASE_CONFIG, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    ),
    "lfm2": lambda: tf.Lfm2ForCausalLM(
        tf.Lfm2Config(**_BASE_CONFIG, conv_bias=True, layer_types=["conv", "full_attention"] * 2)
    ),
}
_UNREGISTERED_BUILDERS = {
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(
            vocab_size=_BASE_CONFIG["vocab_size"],
            n_embd=32,
            n_layer=2,
            n_head=4,
            n_positions=8192,
            initializer_range=0.15,
            **_TOKEN_IDS,
        )
    ),
    # Sliding windows, with attention sinks and experts.
    "gpt-oss": lambda: tf.GptOssForCausalLM(
        tf.GptOssConfig(
            **_BASE_CONFIG, **_SLIDING_WINDOW_CONFIG, num_local_experts=4, num_experts_per_tok=2
        )
    ),
    # Convolution and recurrent states, beside keys and values.
    "qwen3-next": lambda: tf.Qwen3NextForCausalLM(
        tf.Qwen3NextConfig(
            **_BASE_CONFIG, **_DELTA_NET_CONFIG, **_MOE_CONFIG, shared_expert_intermediate_size=16
        )
    ),
    "phimoe-longrope": lambda: tf.PhimoeForCausalLM(
        tf.PhimoeConfig(
            **_BASE_CONFIG | {"head_dim": 8},
            num_local_experts=4,
            rope_parameters=_LONGROPE_PARAMETERS
            | {"short_mscale": 1.1, "long_mscale": 1.4}
            | _build_factors(4),
        )
    ),
}
_UNFORKABLE_BUILDERS = {
    "gemma3-bidirectional": lambda: tf.Gemma3ForCausalLM(
        tf.Gemma3TextConfig(**_BASE_CONFIG, use_bidirectional_attention=True)
    ),
    # Its Mamba layers resume from their state only for a single token.
    "jamba": lambda: tf.JambaForCausalLM(
        tf.JambaConfig(**_BASE_CONFIG, attn_layer_period=2, attn_layer_offset=1, num_experts=2)
    ),
    "openai-gpt": lambda: tf.OpenAIGPTLMHeadModel(
        tf.OpenAIGPTConfig(vocab_size=_BASE_CONFIG["vocab_size"], n_embd=32, n_layer=2, n_head=4)
    ),
}
ARCHITECTURES = list(_MODEL_BUILDERS)
"""The tiny models that run on the radix tree."""
UNREGISTERED_ARCHITECTURES = list(_UNREGISTERED_BUILDERS)
UNFORKABLE_ARCHITECTURES = list(_UNFORKABLE_BUILDERS)


def _build_factors(factor_count):
    return {
        "short_factor": [1.0 + 0.1 * index for index in range(factor_count)],
        "long_factor": [2.0 + 3.0 * index for index in range(factor_count)],
    }


def build_tiny_model(architecture):
    torch.manual_seed(0)
    model = (_MODEL_BUILDERS | _UNREGISTERED_BUILDERS | _UNFORKABLE_BUILDERS)[architecture]()
    for name, weight in model.named_parameters():
        # With the default decay a recurrent state fades so fast that a broken fork would pass.
        if name.endswith("A_log"):
            weight.data.fill_(-4)
        # Biases start at zero, which would hide one that is dropped.
        elif name.endswith(".bias"):
            weight.data.normal_(0, 0.15)
        # Gemma 4 leaves the scale of attention scores to this norm. At 1, bfloat16 is chaotic.
        elif architecture.startswith("gemma4") and name.endswith("q_norm.weight"):
            weight.data.fill_(0.25)
    return model.eval()


def save_tiny_model(architecture, model_directory):
    build_tiny_model(architecture).save_pretrained(model_directory)
    tf.AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(model_directory)
    return model_directory


def get_auto_class(architecture):
    is_multimodal = "multimodal" in architecture
    return tf.AutoModelForImageTextToText if is_multimodal else tf.AutoModelForCausalLM


class ReferenceModel:
    def __init__(self, name, auto_class=tf.AutoModelForCausalLM):
        self.model = auto_class.from_pretrained(name, dtype=torch.float32).eval()
        self.tokenizer = tf.AutoTokenizer.from_pretrained(name)

    @torch.inference_mode()
    def compute_logprobs(self, token_ids, logits_to_keep=1):
        logits = self.model(torch.tensor([token_ids]), logits_to_keep=logits_to_keep).logits
        return logits[0].log_softmax(-1)

    def assert_matches(self, result):
        assert result.trace.branches
        for branch in result.trace.branches:
            labels = [
                self.tokenizer.encode(code, add_special_tokens=False) for code in branch.codes
            ]
            logprobs = self.compute_logprobs([*branch.prefix, *branch.suffix])[-1]
            expected = logprobs[[token for [token] in labels]].log_softmax(-1)
            assert branch.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
