"""The front end that makes a program with ranges from a module with symbolic sizes."""

import io
from collections.abc import Iterator

import jax

from pjrtctx._compiler import jobs
from pjrtctx._compiler.contract import EXACT, MAX_PASSED, Contract
from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.constants import CONTROL_FLOW
from pjrtctx._compiler.ir.function import edit
from pjrtctx._compiler.ir.mlir import Module, ir
from pjrtctx._compiler.ir.parse import parse
from pjrtctx._compiler.legalize import entry, inline, shapes
from pjrtctx._compiler.optimize import loops
from pjrtctx._compiler.spec import CompileSpec, Entry, Lowered
from pjrtctx._graph import interface
from pjrtctx._graph.planning.request import RangedChoices
from pjrtctx._graph.stablehlo import calls, moves
from pjrtctx._graph.stablehlo.rewriter import Rewriter, is_symbolic, rule_for
from pjrtctx._graph.stablehlo.site import name_of
from pjrtctx._graph.traced import jnp, lax, ranges
from pjrtctx._graph.varying import contracts, sizes
from pjrtctx._graph.varying.ledger import Ledger, NeedsExact
from pjrtctx._process import records
from pjrtctx._tracing import lowering


def lower(program: bytes, encoded: str, spec: CompileSpec) -> Lowered:
    """Lets as many of the sizes vary as the request asks for and the operations allow."""
    choices = records.decode(RangedChoices, encoded)
    original, groups, because = jobs.lowered(program, choices.entry), choices.request.groups, None
    while max(groups) != EXACT:
        with mlir.new_context():
            try:
                return _with_ranges(_opened(original), choices, groups, spec, because)
            except NeedsExact as need:
                fixed = need.sources & set(groups) or set(groups)
                groups = tuple(EXACT if group in fixed else group for group in groups)
                because = because or need.node
    return original._replace(shapes=spec.shapes, contract=Contract.exact(len(groups), because))


def exact_operations(program: bytes, how: Entry) -> list[list[str]]:
    """Returns the operations that have a symbolic size for which they have no rule."""
    with mlir.new_context():
        return [sorted(set(_without_rules(_opened(jobs.lowered(program, how)))))]


def _without_rules(module: Module) -> Iterator[str]:
    for op in filter(is_symbolic, mlir.walk(mlir.functions(module)["main"])):
        if (rule := rule_for(op)) is moves.on_each_item:
            shape = op.operands[0].type.shape
            lacks_rule = any(shape[axis] < 0 for axis in moves.mixed_axes(op))
        else:
            is_structure = op.name in CONTROL_FLOW or op.name.endswith(".return")
            lacks_rule = rule is calls.custom_call or not (rule or is_structure)
        if lacks_rule:
            yield name_of(op)


def _opened(original: Lowered) -> Module:
    """Returns the module as one function, whose loops do not carry the sizes."""
    module = parse(original.code, original.function)
    entry.normalize(module, original.platform_index)
    for op in filter(is_symbolic, mlir.walk(module, "stablehlo.composite")):
        shapes.open_composite(op)
    inline.apply(module)
    loops.apply(mlir.functions(module)["main"])
    return module


def _with_ranges(
    module: Module,
    choices: RangedChoices,
    groups: tuple[int, ...],
    spec: CompileSpec,
    because: str | None,
) -> Lowered:
    """The program takes the real sizes after the module's own inputs."""
    ledger, request = Ledger(None), choices.request
    ledger.tells_kernels = spec.instruction_set is not None
    given = zip(contracts.call_sizes(ledger, request, groups), request.extents(groups), strict=True)
    with (
        lowering.without_back_ends(),
        jax.enable_x64(True),
        interface.using(interface.Implementation(jnp, lax, ranges)),
        edit(mlir.functions(module)["main"]) as main,
    ):
        limits = [shapes.bounds(each.type) for each in main.inputs]
        shapes.drop_bounds(module)
        vector = main.add_input(ir.Type.parse(f"tensor<{MAX_PASSED}xi32>"))
        rewriter = Rewriter(module, spec, ledger, vector, choices.poison)
        for at, (value, real) in enumerate(zip(main.inputs, spec.shapes or (), strict=False)):
            shape, extents = (list(real), list(real)) if at in spec.weights else next(given)
            if any(0 <= most < size for most, size in zip(limits[at], shape, strict=False)):
                raise NeedsExact(sizes.sources(shape))
            rewriter.retype(value, list(zip(shape, extents, strict=True)))
        results = [each.shape for each in rewriter.block(main.block)]
        rewriter.finish()
        main.reread_outputs()
    module.operation.verify()
    with io.BytesIO() as bytecode:
        module.operation.write_bytecode(bytecode)
        contract = contracts.agreed(ledger, groups, results, rewriter.work, (), because)
        return Lowered(bytecode.getvalue(), contract=contract)
