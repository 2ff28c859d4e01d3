"""Models that `torch.onnx.export` writes, with each of its exporters, against ONNX Runtime."""

import architectures
import numpy as np
import pytest
from support import floats

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


def resnet():
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    return ResNetModel(config), [floats(2, 3, 224, 224), floats(1, 3, 224, 224)], [0]


def vit():
    from transformers import ViTModel

    model = ViTModel.from_pretrained("google/vit-base-patch16-224", attn_implementation="eager")
    return model, [floats(2, 3, 224, 224), floats(1, 3, 224, 224)], [0]


def whisper():
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager")
    return model.encoder, [floats(2, 80, 3000), floats(1, 80, 3000)], [0]


def smollm():
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", use_cache=False)
    return model.float(), [np.arange(100, 114).reshape(2, 7), np.arange(500, 520)[None]], [0, 1]


@pytest.mark.sampled(8)
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("make", [resnet, vit, whisper, smollm])
def test_an_export(agrees, tmp_path, make, dynamo):
    import torch

    inner, inputs, axes = make()

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            # Without a mask, transformers uses an operation that the older exporter lacks.
            mask = {"attention_mask": torch.ones_like(x)} if make is smollm else {}
            return self.inner(x, **mask)[0]

    names = {axis: f"size{axis}" for axis in axes}
    dynamic = {"dynamic_shapes": [names]} if dynamo else {"dynamic_axes": {"x": names}}
    example, path = (torch.from_numpy(inputs[0]),), tmp_path / "model.onnx"
    torch.onnx.export(
        FirstOutput().eval(), example, path, input_names=["x"], dynamo=dynamo, **dynamic
    )
    agrees(path, *({"x": x} for x in inputs))


@pytest.mark.parametrize("name", ["m.pt", "m.pt2", "script.pt"])
def test_pytorchs_own_files_say_how_to_convert_them(cpu, tmp_path, name):
    import torch

    from pjrtctx import LoadError

    module = torch.nn.Linear(300, 300)
    if name == "m.pt2":
        torch.export.save(torch.export.export(module, (torch.ones(300),)), tmp_path / name)
    else:
        torch.jit.script(module).save(tmp_path / name) if "script" in name else torch.save(
            module.state_dict(), tmp_path / name
        )
    with pytest.raises(
        LoadError, match="torch.export.load" if name == "m.pt2" else "example_inputs"
    ):
        cpu.load(tmp_path / name)


@pytest.mark.sampled(13)
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_an_architecture_at_varying_sizes(agrees, tmp_path, name):
    architectures.export(name, tmp_path / "model.onnx")
    kind, random = architectures.ARCHITECTURES[name][0], np.random.default_rng(0)
    agrees(tmp_path / "model.onnx", *(architectures.feed(kind, random) for _ in range(4)))
