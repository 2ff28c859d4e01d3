"""Runs ONNX Runtime's model builder on small random models.

Usage: make_families.py FOLDER [FAMILY…]. It needs onnxruntime-genai.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from onnxruntime_genai.models import builder
from onnxruntime_genai.models.builder import Gemma3Model, Model
from safetensors.torch import load_file, save_file

SIZES = {
    **{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 256},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32},
    **{"max_position_embeddings": 128, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
    "initializer_range": 0.1,
}
WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GLOBAL_HEADS = {"global_head_dim": 64, "num_global_key_value_heads": 1}
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
ROTATION = {"rope_type": "default", "rope_theta": 1e4}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "rope_parameters": {
        **ROTATION,
        "partial_rotary_factor": 0.5,
        **{"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    },
}
# Each family's name in transformers, and how it differs from SIZES.
FAMILIES = {
    **{name: {} for name in ("ernie4_5", "gemma", "granite", "llama", "nemotron", "olmo")},
    **{name: {} for name in ("hunyuan_v1_dense", "phi", "qwen2", "qwen3", "smollm3")},
    "phi3": {"original_max_position_embeddings": 128},
    "mistral": {"sliding_window": 8},
    "gemma2": WINDOWED,
    "gemma3_text": WINDOWED | {"num_hidden_layers": 6, "layer_types": None},
    "gemma4_unified": WINDOWED | GLOBAL_HEADS,
    "gpt_oss": WINDOWED | EXPERTS,
    "granitemoehybrid": EXPERTS
    | {"layer_types": ["attention"] * 2, "shared_intermediate_size": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": EXPERTS
    | {
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "moe_intermediate_size": 64,
    },
    "qwen2_5_vl": {"rope_parameters": {**ROTATION, "mrope_section": [4, 6, 6]}},
    "qwen3_vl": {"rope_parameters": {**ROTATION, "mrope_section": [6, 5, 5]}},
    "qwen3_5": LINEAR,
    "qwen3_5_moe": LINEAR
    | EXPERTS
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
}
EYES = {"depth": 1, "hidden_size": 32, "num_heads": 2}
WITH_PICTURES = {
    "gemma4_unified": None,
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), EYES),
}


def add_experts_in_mxfp4(path: Path) -> None:
    """The builder reads gpt-oss's experts only in the form that they were published in."""
    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, k, n = tensors[name].shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, n, k // 32), 122, dtype=torch.uint8)
    save_file(tensors, path)


def build(folder: Path, family: str) -> None:
    torch.manual_seed(0)
    settings, kind = SIZES | FAMILIES[family], transformers.AutoModelForCausalLM
    if family in WITH_PICTURES:
        settings = {"text_config": settings, "vision_config": WITH_PICTURES[family]}
        settings |= GLOBAL_HEADS if family == "gemma4_unified" else {}  # where the builder looks
        kind = transformers.AutoModelForImageTextToText
    config, source = (
        transformers.AutoConfig.for_model(family, **settings),
        folder / family / "source",
    )
    kind.from_config(config).save_pretrained(source)
    if family == "gpt_oss":
        add_experts_in_mxfp4(source / "model.safetensors")
    for precision in ("fp32", "int4"):
        output, cache = str(folder / family / precision), str(folder / "cache")
        given = None, str(source), output, precision, "cpu", cache
        # The models have no tokenizer, and decoding by ids needs none.
        with (
            mock.patch.object(transformers.AutoTokenizer, "from_pretrained"),
            mock.patch.object(Model, "make_genai_config"),
            mock.patch.object(Model, "save_processing"),
            # The builder predates the way in which transformers describes Gemma's layers.
            mock.patch.object(Gemma3Model, "make_rope_init"),
            mock.patch.object(
                transformers.Gemma3TextConfig, "rope_local_base_freq", 1e4, create=True
            ),
            mock.patch.object(
                transformers.PretrainedConfig, "allow_global_per_layer_attribute_access", True
            ),
        ):
            options = builder.parse_extra_options(*given, ["exclude_embeds=false"])
            builder.create_model(*given, **options)


if __name__ == "__main__":
    for each in sys.argv[2:] or FAMILIES:
        build(Path(sys.argv[1]), each)
