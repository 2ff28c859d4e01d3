"""Serializes a program for the StableHLO version of the plugin that will read it."""

from pjrtctx._compiler.ir.mlir import Module, stablehlo, xla

OLDEST_READER = "1.17.0"  # the StableHLO of jaxlib 0.10.2, the oldest that pjrtctx supports


def version_for(plugin_version: str | None) -> str:
    # A plugin that names no version is promised, by upstream, programs twelve weeks old.
    wanted = plugin_version or stablehlo.get_version_from_compatibility_requirement(
        stablehlo.StablehloCompatibilityRequirement.WEEK_12
    )
    return str(stablehlo.get_smaller_version(wanted, stablehlo.get_current_version()))


def serialize(module: Module, version: str) -> bytes:
    try:
        # This expands CHLO and newer ops first, and leaves Shardy's ops as they are.
        return bytes(xla.serialize_portable_artifact(module, version, True))
    except RuntimeError as error:
        raise ValueError(
            f"the program cannot be written as StableHLO {version}, which the plugin reads; "
            f"upgrade the plugin, or export with an older framework. {error}"
        ) from None
