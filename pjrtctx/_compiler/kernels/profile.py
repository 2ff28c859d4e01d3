"""Numbers a program's calls of kernels, and describes them for a profile."""

from collections import Counter

from pjrtctx._compiler.ir import arrays, mlir
from pjrtctx._compiler.ir.mlir import Module, Operation, Value, ir
from pjrtctx._compiler.spec import KernelCall, first_site
from pjrtctx._kernels.native import RESERVED_PREFIX

_FREE = ("constant", "reshape", "broadcast_in_dim", "optimization_barrier")


def number_calls(module: Module) -> tuple[KernelCall, ...]:
    calls = [op for op in mlir.custom_calls(module) if mlir.target(op).startswith(RESERVED_PREFIX)]
    seen = {value for call in calls for value in call.results}
    described = []
    for call in calls:
        shapes = (
            "x".join(map(str, each.type.shape)) for each in (call.operands[1], call.results[0])
        )
        kernel = mlir.target(call).removeprefix(RESERVED_PREFIX)
        described.append(KernelCall(kernel, " to ".join(shapes), _work_before(call, seen)))
    end = mlir.terminator(mlir.body(mlir.functions(module)["main"]))
    described.append(KernelCall("", "", _work_before(end, seen)))
    for site, call in enumerate(calls, first_site(described)):
        call.attributes["mhlo.backend_config"] = ir.DictAttr.get({"site": mlir.integer(site)})
    return tuple(described)


def _work_before(user: Operation, seen: set[Value]) -> str:
    """Names the operations that `user` is the first to need, the largest first."""
    pending, sizes = list(user.operands), Counter[str]()
    while pending:
        if (value := pending.pop()) not in seen and (op := mlir.producer(value)):
            seen.update(op.results)
            pending += op.operands
            if (name := op.name.partition(".")[2]) not in _FREE:
                sizes[name] += int(
                    min(max(map(arrays.nbytes, (value, *list(op.operands)[:1]))), 2**40)
                )
    return ", ".join(name for name, _ in sizes.most_common(4))
