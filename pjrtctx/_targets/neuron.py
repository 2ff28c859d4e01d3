"""AWS Trainium and Inferentia."""

from dataclasses import replace

from pjrtctx._drivers.device import DeviceInfo
from pjrtctx._drivers.interface import Client, DeviceFacts
from pjrtctx._targets import system
from pjrtctx._targets.target import BFLOAT16, Hardware, Target


class Neuron(Target):
    has_hardware_check = True
    absent = "no Neuron device file (/dev/neuron0)"
    hardware_remedy = "On a Trainium or Inferentia instance, install the aws-neuronx-dkms driver"
    install_remedy = (
        "Install libneuronxla and neuronx-cc. Their wheels come from AWS's own index, "
        "https://pip.repos.neuron.amazonaws.com"
    )
    wheel_files = ("libneuronxla/libneuronpjrt.so",)
    variable_prefixes = ("NEURON_",)
    device_files = ("dev/neuron[0-9]*",)
    is_exclusive = True
    busy_words = r"NeuronCore\S* not available|NRT_RESOURCE|resource busy"

    def find_hardware(self) -> Hardware | None:
        files = system.numbered(self.root / "dev", "neuron")
        if not files:
            return None
        return Hardware(
            ", ".join(f"/dev/{file.name}" for file in files),
            identity=system.read(self.root / "sys/module/neuron/version"),
            locked=None if system.can_open(files[0]) else files[0],
        )

    def describe(self, facts: DeviceFacts, client: Client) -> DeviceInfo:
        return replace(super().describe(facts, client), preferred_dtype=BFLOAT16)

    def diagnose(self, plugin: str, failure: str) -> list[str]:
        remedies = []
        if "libnrt" in failure or "libnccom" in failure:
            remedies.append("Install aws-neuronx-runtime-lib and aws-neuronx-collectives")
        if system.which("neuronx-cc") is None:
            remedies.append(f"neuronx-cc is not on PATH. {self.install_remedy}")
        return remedies
