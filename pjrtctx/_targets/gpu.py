"""What XLA's GPU plugins have in common, whoever made the card."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pjrtctx._drivers.device import DeviceInfo
from pjrtctx._drivers.interface import Client, DeviceFacts, Driver
from pjrtctx._targets.target import Target, best_first
from pjrtctx._types.errors import PlatformUnavailable
from pjrtctx._types.options import CompileOptions, CreateOptions, PluginOption, XlaOverride

# XLA's default of 0.75 is meant for preallocation, but it also caps a pool that grows.
GROWING_POOL_LIMIT = 0.95


class Gpu(Target):
    has_hardware_check = tunes_convolutions = True
    dlpack_type: int
    visibility_variables: tuple[str, ...]  # with which a launcher hides cards from a process

    def for_this_process(self, options: CreateOptions) -> CreateOptions:
        index = options.job.local_index if options.job else None
        shown = filter(None, map(os.environ.get, self.visibility_variables))
        has_own_card = any("," not in cards for cards in shown)
        if index is None or options.visible_devices is not None or has_own_card:
            return options
        return replace(options, visible_devices=[index])

    def create_client(self, driver: Driver, options: CreateOptions) -> Client:
        client = super().create_client(driver, self.for_this_process(options))
        client.runs_block_compiles = True  # the autotuner locks the card against every run
        return client

    def open(self, driver: Driver, options: CreateOptions) -> tuple[Client, list[DeviceInfo]]:
        """A client's programs run only on cards like its first, so it gets only the best kind."""
        client, found = super().open(driver, options)
        asked = self.for_this_process(options).visible_devices
        given = {device.id for device in found if getattr(device, "is_local", True)}
        if asked and not given <= set(asked):
            client.close()
            raise PlatformUnavailable(
                f"the plugin gave the cards {sorted(given)}, and not {list(asked)}. Old plugins "
                "keep the first visible_devices of a process, so open all and choose with device="
            )
        ranked = best_first(found)
        kept = [device.id for device in ranked if device.kind == ranked[0].kind]
        if len(kept) in (0, len(found)) or options.job:  # whose peers would have to open again too
            return client, found
        client.close()
        client, devices = super().open(driver, replace(options, visible_devices=sorted(kept)))
        differs = f"it is of another kind than {ranked[0]}; choose it with visible_devices"
        left_out = [
            replace(device._record(), ineligible=device.ineligible or differs)
            for device in found
            if device.id not in kept
        ]
        return client, sorted([*devices, *left_out], key=lambda device: device.id)

    def describe(self, facts: DeviceFacts, client: Client) -> DeviceInfo:
        device = replace(super().describe(facts, client), id=facts.ordinal)
        total = facts.attributes.get("device_memory_bytes_limit")  # the card's, not the pool's
        return replace(device, memory=total) if isinstance(total, int) else device

    def client_options(self, options: CreateOptions) -> dict[str, PluginOption]:
        fraction = options.memory_fraction or (None if options.preallocate else GROWING_POOL_LIMIT)
        chosen: dict[str, Any] = {
            "preallocate": options.preallocate,
            "memory_fraction": fraction and float(fraction),
            "allocator": options.allocator,
            "visible_devices": options.visible_devices,
            "node_id": options.job and options.job.process_index,
            "num_nodes": options.job and options.job.process_count,
        }
        return {name: value for name, value in chosen.items() if value is not None}

    def compile_overrides(self, options: CompileOptions) -> dict[str, XlaOverride]:
        return {"xla_gpu_enable_command_buffer": ""} if options.graphs is False else {}

    def load_driver(self, plugin: str) -> Driver:
        # jax_plugins/xla_cuda13 has its kernels in jax_cuda13_plugin.
        self._companion = f"jax_{Path(plugin).parent.name.removeprefix('xla_')}_plugin"
        return super().load_driver(plugin)

    def kernel_modules(self) -> list[str]:
        names = ("_linalg", "_math", "_prng", "_solver", "_sparse", "_hybrid", "_rnn")
        return [f"{self._companion}.{name}" for name in names]

    def dlpack_device(self, facts: DeviceFacts) -> tuple[int, int]:
        return self.dlpack_type, facts.ordinal
