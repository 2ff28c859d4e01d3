"""Reading and verifying a program, so that a plugin sees nothing that would abort it."""

import graphlib
import re
from itertools import accumulate

from pjrtctx._compiler.ir import mlir
from pjrtctx._compiler.ir.mlir import Module, Operation, ir, stablehlo
from pjrtctx._compiler.spec import BYTECODE_MAGIC, no_entry_point
from pjrtctx._types.errors import CompileError

MAX_NESTING = 200  # MLIR's parser recurses, and has no limit of its own
MAX_OPERATIONS = 5_000_000

_PRODUCER = re.compile(rb"StableHLO_v(\d+\.\d+\.\d+)")
_BRACKET = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//.*|->|([(\[{<])|([)\]}>])')
_STRING = re.compile(rb'((?:name)? = )?"((?:[^"\\]++|\\.)*+)"')
_HIGH_BYTE = re.compile(rb"(?<!\\)\\([89A-F][0-9A-F])")
_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def parse(program: str | bytes, entry_point: str | None = None) -> Module:
    """Returns a verified module whose entry point is named `main`."""
    module = _parse_text(program) if isinstance(program, str) else _parse_bytecode(program)
    module.operation.verify()
    _check_names(module)
    for op in mlir.walk(module, "arith.constant"):  # as IREE's test models write constants
        if isinstance(op.result.type, ir.RankedTensorType):
            with ir.InsertionPoint(op):
                same = mlir.create(
                    "stablehlo.constant", [], [op.result.type], **mlir.attributes(op)
                )
            mlir.replace(op, [same.result])
    functions = mlir.functions(module)
    if (chosen := _entry_point(functions, entry_point)) != "main":
        for old, new in (("main", "main." + max(functions, key=len)), (chosen, "main")):
            if old in functions:
                for function in functions.values():
                    ir.SymbolTable.replace_all_symbol_uses(old, new, function)
                ir.SymbolTable.set_symbol_name(functions[old], new)
        functions = mlir.functions(module)
    for name, function in functions.items():
        if len(function.regions[0].blocks) != 1:
            raise CompileError(f"the function {name} must have a body of one block")
    _check_calls(functions)
    functions["main"].attributes["sym_visibility"] = ir.StringAttr.get("public")
    return module


def _entry_point(functions: dict[str, Operation], wanted: str | None) -> str:
    if (wanted or "main") in functions:
        return wanted or "main"
    called = {name for function in functions.values() for name in _callees(function)}
    roots = [name for name in functions if name not in called]
    visibility = {name: mlir.attribute(functions[name], "sym_visibility") for name in roots}
    public = [name for name in roots if getattr(visibility[name], "value", "public") == "public"]
    if wanted is None and len(public or roots) == 1:
        return (public or roots)[0]
    raise CompileError(no_entry_point(public or functions, wanted))


def _callees(function: Operation) -> list[str]:
    return [op.attributes[_CALLEES[op.name]].value for op in mlir.walk(function, *_CALLEES)]


def producer_version(program: str | bytes) -> str | None:
    """The StableHLO version that portable bytecode was written for."""
    found = _PRODUCER.search(program[:64]) if isinstance(program, bytes) else None
    return found[1].decode() if found else None


def _check_names(module: Module) -> None:
    """jaxlib's bindings end the process when they are asked for a name that is not UTF-8."""
    printed = module.operation.get_asm(
        large_elements_limit=0, enable_debug_info=True, print_generic_op_form=True, binary=True
    )
    for assigned, literal in _STRING.findall(printed) if _HIGH_BYTE.search(printed) else ():
        if not assigned or assigned.endswith(b"name = "):  # other values may be any bytes
            try:
                _HIGH_BYTE.sub(lambda byte: bytes.fromhex(byte[1].decode()), literal).decode()
            except UnicodeDecodeError:
                raise CompileError("the program is damaged: a name in it is not UTF-8") from None


def _check_calls(functions: dict[str, Operation]) -> None:
    sizes = {name: len(mlir.walk(function)) for name, function in functions.items()}
    callees = {name: _callees(function) for name, function in functions.items()}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            sizes[name] += sum(sizes[callee] for callee in callees[name])
    except graphlib.CycleError as error:
        raise CompileError(f"XLA has no recursion: {' calls '.join(error.args[1])}") from None
    if sizes["main"] > MAX_OPERATIONS:
        raise CompileError(
            f"with its calls inlined, the program has over {MAX_OPERATIONS} operations"
        )


def _parse_text(text: str) -> Module:
    text = text.removeprefix("\ufeff")
    steps = (bool(opens) - bool(closes) for opens, closes in _BRACKET.findall(text))
    if max(accumulate(steps), default=0) > MAX_NESTING:
        raise CompileError(f"the program's brackets are nested more than {MAX_NESTING} deep")
    return ir.Module.parse(text.encode(errors="replace"))


def _parse_bytecode(bytecode: bytes) -> Module:
    if not bytecode.startswith(BYTECODE_MAGIC):
        raise CompileError("these bytes are not StableHLO bytecode; give text as a str")
    theirs = producer_version(bytecode)
    try:
        if theirs is None:  # plain MLIR bytecode, which only its own jaxlib is sure to read
            return ir.Module.parse(bytecode)
        return stablehlo.deserialize_portable_artifact(ir.Context.current, bytecode)
    except (ValueError, ir.MLIRError):
        ours = stablehlo.get_current_version()
        if theirs and _numbers(theirs) > _numbers(ours):
            raise CompileError(
                f"the program is StableHLO {theirs}, and the installed jaxlib reads up to {ours}. "
                + mlir.UPGRADE
            ) from None
        raise ValueError("the StableHLO bytecode is truncated or damaged") from None


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
