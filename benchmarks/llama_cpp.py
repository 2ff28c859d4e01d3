"""Times llama.cpp on SmolLM2-135M. It needs `llama-bench` on the path, and `pip install gguf`."""

import json
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

IS_INSTALLED = bool(shutil.which("llama-bench") and find_spec("gguf"))
TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def write(path: Path, repository: str, weights: dict[str, np.ndarray], dtype: str) -> None:
    """The file is only fit for timing: it has no vocabulary, and its heads are not reordered."""
    import gguf

    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, array in weights.items():
        kind = gguf.GGMLQuantizationType[TYPES[dtype] if array.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(array, kind), None, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds_per_token(path: Path, threads: int, tokens: int, past: int = 0) -> float:
    return _seconds(path, threads, f"--n-prompt 0 --n-gen {tokens} --n-depth {past}")


def seconds_for_prompt(path: Path, threads: int, tokens: int) -> float:
    return tokens * _seconds(path, threads, f"--n-prompt {tokens} --n-gen 0")


def _seconds(path: Path, threads: int, work: str) -> float:
    flags = f"{work} --threads {threads} --repetitions 2 --output json"
    command = ["llama-bench", "--model", path, *flags.split()]
    (result,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return 1 / result["avg_ts"]
