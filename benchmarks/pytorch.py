"""One architecture with random weights, as an ONNX file, beside PyTorch on the selected device."""

import argparse
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from timing import alone, race, report

import pjrtctx

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LARGE_BATCHES = {"bert": 32, "resnet": 64, "whisper": 4, "prompt": 4, "decoding": 32}


class Plain(torch.nn.Module):
    """Takes and returns only tensors. A decoder's come as keys and values for each layer."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, *past):
        if not past:
            return (self.inner(x)[0],)
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        hidden = self.inner(x, past_key_values=cache, use_cache=True)[0]
        return hidden, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def built(name, batch, is_tiny):
    """Returns a module and its inputs."""
    depth, tokens = 1 if is_tiny else 12, partial(torch.randint, 1000, 8000)
    if name == "bert":
        return transformers.BertModel(transformers.BertConfig(num_hidden_layers=depth)), [
            tokens((batch, 128))
        ]
    if name == "resnet":
        config = transformers.ResNetConfig(depths=[1] * 4 if is_tiny else [3, 4, 6, 3])
        return transformers.ResNetModel(config), [torch.randn(batch, 3, 224, 224)]
    if name == "whisper":
        config = transformers.WhisperConfig(
            d_model=768,
            encoder_layers=depth,
            encoder_attention_heads=12,
            encoder_ffn_dim=3072,
            decoder_layers=1,
            decoder_attention_heads=12,
        )
        return transformers.WhisperModel(config).encoder, [torch.randn(batch, 80, 3000)]
    width, layers, length = (256, 1, 64) if is_tiny else (2048, 6, 2048)
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        use_cache=False,
    )
    cache = [torch.randn(batch, 8, length // 2, width // 32) for _ in range(2 * layers)]
    inputs = [tokens((batch, length))] if name == "prompt" else [tokens((batch, 1)), *cache]
    return transformers.LlamaModel(config), inputs


def prepared(name, batch, dtype, is_tiny):
    with torch.device(DEVICE):
        inner, inputs = built(name, batch, is_tiny)
    for each in inner.parameters():
        if each.ndim == 1:  # these start as zeros and ones, which an exporter leaves out
            each += torch.randn_like(each) / 20
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    return Plain(inner).eval().to(dtype), inputs


def in_a_cuda_graph(function, inputs):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            function(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        function(*inputs)
    return graph.replay


def compare(options, batch, platform, folder):
    module, inputs = prepared(options.name, batch, getattr(torch, options.dtype), options.tiny)
    torch.onnx.export(module, tuple(inputs), path := Path(folder, "model.onnx"), verbose=False)
    arrays, wanted = [x.cpu().numpy() for x in inputs], module(*inputs)[0].float().cpu().numpy()

    start = time.perf_counter()
    model = platform.load(path, options=pjrtctx.CompileOptions(matmul_precision="default"))

    def first(results):
        return results[0] if isinstance(results, tuple) else results

    error = abs(first(model.run(*arrays)) - wanted).max() / abs(wanted).max()
    case = f"{options.name}, batch {batch}, {options.dtype}"
    print(f"{case}: first result after {time.perf_counter() - start:.1f} s, off by {error:.0e}")
    if not error < 0.05:
        raise SystemExit("That is not PyTorch's result.")

    peers = {"eager": partial(module, *inputs)}
    if DEVICE == "cuda":
        torch.compiler.reset()
        peers["CUDA graph"] = in_a_cuda_graph(module, inputs)
        peers["torch.compile"] = in_a_cuda_graph(torch.compile(module, dynamic=False), inputs)
    buffers, wait = platform.put(arrays), getattr(torch, DEVICE).synchronize
    on_device = {"pjrtctx": lambda: first(model(*buffers)).wait()}
    on_device |= {peer: lambda call=call: (call(), wait()) for peer, call in peers.items()}
    on_host = {
        "pjrtctx": partial(model.run, *arrays),
        "eager": lambda: [
            y.cpu() for y in module(*(torch.from_numpy(x).to(DEVICE) for x in arrays))
        ],
    }
    with alone(options.asks):
        # The first few calls after another's turn find the host's caches cold.
        report(f"{case}, with Buffers", race(on_device, 1 if options.tiny else 10, rounds=3))
        report(f"{case}, with NumPy arrays", race(on_host, 1, rounds=3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=LARGE_BATCHES)
    parser.add_argument("dtype", choices=("float16", "float32"))
    parser.add_argument("--asks", action="store_true", help="wait for a line before each timing")
    parser.add_argument("--tiny", action="store_true", help="one layer and one case, for a CPU")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    for size in (1,) if options.tiny else (1, LARGE_BATCHES[options.name]):
        with tempfile.TemporaryDirectory() as scratch, pjrtctx.Context(cache=False) as context:
            compare(options, size, context.auto_platform(), scratch)
