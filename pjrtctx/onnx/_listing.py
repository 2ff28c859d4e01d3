"""Lists onnxruntime as installed. Only `install` imports this, since importlib.metadata is slow."""

import importlib.metadata
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Listing(importlib.metadata.Distribution):
    """Some libraries ask whether the package is installed before they import it."""

    def __init__(self, name: str, version: str) -> None:
        self._name = name
        self._text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(path)

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any) -> Iterator[importlib.metadata.Distribution]:
        if context.name in (None, self._name):
            yield self
