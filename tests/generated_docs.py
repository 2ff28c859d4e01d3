"""The tables in the manual that come from the code. Run this file to write them again."""

import re
from collections import defaultdict

from support import REPOSITORY


def onnx_operators():
    from pjrtctx._graph.operators import EXACT_SIZES, TABLE
    from pjrtctx._graph.passes import RANDOM
    from pjrtctx._graph.planning.kinds import HOST_ONLY

    rows = defaultdict(set)
    for (domain, name), operator in TABLE.items():
        family = operator.function.__module__.rpartition(".")[2].replace("_", " ").capitalize()
        # Only our own passes write the others of our domain.
        if domain != "pjrtctx" or name in RANDOM - {"TrainingDropout"}:
            rows[family if domain in ("", "pjrtctx") else f"`{domain}`"].add(name)
    rows["Shapes"].add("Constant")  # which the reader takes
    rows["**Always interpreted**"] = set(HOST_ONLY) - {"RandomKey"}
    rows["**With exact sizes only**"] = set(EXACT_SIZES)
    yield "| Family | Operators |"
    yield "|---|---|"
    for family in sorted(rows, key=lambda each: (each[0] == "*", each[0] == "`", each)):
        yield f"| {family} | {', '.join(sorted(rows[family]))} |"


MIMICKED = "InferenceSession", "SessionOptions", "RunOptions", "OrtValue", "IOBinding"


def mimicked_names():
    from oracles import onnxruntime

    from pjrtctx import onnx

    yield "| In | pjrtctx has |"
    yield "|---|---|"
    pairs = {"onnxruntime": (onnx, onnxruntime)}
    pairs |= {name: (getattr(onnx, name), getattr(onnxruntime, name)) for name in MIMICKED}
    for owner, (ours, theirs) in pairs.items():
        shared = sorted(name for name in set(dir(ours)) & set(dir(theirs)) if name[0] != "_")
        yield f"| `{owner}` | {', '.join(f'`{name}`' for name in shared)} |"


TABLES = {
    "docs/onnx-runtime.md": mimicked_names,
    "docs/onnx.md": onnx_operators,
}


def regenerated(page):
    table = "\n".join(TABLES[page]())
    text = (REPOSITORY / page).read_text()
    return re.sub(
        r"(?s)(<!-- \w+ -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{table}\n{m[2]}", text
    )


if __name__ == "__main__":
    for page in TABLES:
        (REPOSITORY / page).write_text(regenerated(page))
