"""The C side of the kernels, as it was built for this processor. Importing this needs no jaxlib."""

from pjrtctx._kernels import _native

Fields = dict[str, int | str]

RESERVED_PREFIX = "pjrtctx_kernel_"  # of the names of the handlers

# A processor that we have no kernels for has no name here, and XLA does all of its work.
_NO_KERNELS: tuple[None, int, bool, list[tuple[str, str, int]]] = None, 0, False, []
INSTRUCTION_SET, PANEL_WIDTH, HAS_QUADS, _exports = _native.instruction_set() or _NO_KERNELS

HANDLERS = {RESERVED_PREFIX + name: address for name, _, address in _exports if address}
MEMBERS = {name: members.replace(",", " ").split() for name, members, _ in _exports}
CHOICES = {
    member: number
    for members in MEMBERS.values()
    for number, member in enumerate(members)
    if member.isupper()
}


def struct(name: str, **fields: int | str) -> list[int]:
    """Returns the integers of a kernel's parameters, or of another struct that the C declares.

    A string stands for the member of an enum that has that name. A field that is left out is zero.
    """
    values = [fields.pop(member, 0) for member in MEMBERS[name]]
    if fields:
        raise TypeError(f"the struct {name} has no fields {list(fields)}")
    return [CHOICES[value] if isinstance(value, str) else int(value) for value in values]
