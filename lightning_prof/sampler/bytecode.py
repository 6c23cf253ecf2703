"""What a function's bytecode says of an offset: its line, the loop around it, and the built-in that it calls.

A function that is written in C has no frame, so its name has to be read from the call.
"""

import builtins
import dis
import linecache
import re
import sys
from bisect import bisect_right
from functools import cached_property
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

import msgspec

from lightning_prof._origins import library_of
from lightning_prof.report.lines import Place
from lightning_prof.sampler.places import place_at

_CALLS = ("CALL", "PRECALL")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "STORE_SUBSCR", "STORE_SLICE")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_MAY_JUMP_BACK = frozenset((*dis.hasjabs, *(opcode for name, opcode in dis.opmap.items() if "BACKWARD" in name)))
_STATEMENT = re.compile(r"(\s*)(?:(?:async )?(class|def) (\w+)|[\w@])")
_LINES_ABOVE = 3
_RESUME = dis.opmap.get("RESUME")
_MOST_FUNCTIONS = 4096


class _Instruction(msgspec.Struct, gc=False):
    """A run keeps tens of thousands. If the garbage collector tracked them, they would set off a full collection."""

    opcode: int
    opname: str
    arg: int | None
    argval: Any
    argrepr: str
    offset: int
    start: tuple[int, int] | None  # the line and column of its expression


class Function:
    """One code object, with what has been read from it so far."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.file = code.co_filename
        self.name = code.co_name
        self.qualified_name: str = getattr(code, "co_qualname", None) or _name_by_indentation(code)
        self.library = library_of(self.file)
        self._places: dict[int, Place] = {}

    @cached_property
    def _shown_name(self) -> str:
        """Its name, or for a comprehension or a lambda that of the function around it, so one line is one place."""
        for name in reversed(self.qualified_name.split(".")):
            if not name.startswith("<"):
                return name
        return "<module>"

    def place(self, offset: int) -> Place:
        if offset not in self._places:
            # Some jumps have no line of their own, and belong to the one before them.
            latest_line = self.code.co_firstlineno
            for start, _, line in self.code.co_lines():
                if start > offset:
                    break
                latest_line = line or latest_line
            self._places[offset] = place_at(self.file, latest_line, self._shown_name)
        return self._places[offset]

    def is_entered_at(self, offset: int) -> bool:
        """Whether the function has yet to do anything, so that the time before belongs to its caller."""
        return offset < 0 or self.code.co_code[offset] == _RESUME

    @cached_property
    def _instructions(self) -> list[_Instruction]:
        return [
            _Instruction(read.opcode, read.opname, read.arg, read.argval, read.argrepr, read.offset, _start_of(read))
            for read in dis.get_instructions(self.code)
        ]

    @cached_property
    def _loops(self) -> dict[int, int]:
        """The offset at which each loop ends, by the one at which it starts."""
        ends: dict[int, int] = {}
        if _MAY_JUMP_BACK.isdisjoint(self.code.co_code[::2]):  # as in most functions, and to read one is slow
            return ends
        for instruction in self._instructions:
            # From Python 3.12 on, exception handlers come last and jump back into the function, which makes no loop.
            if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
                break
            if instruction.opcode in _JUMPS and instruction.argval <= instruction.offset:
                ends[instruction.argval] = instruction.offset
        return ends

    def loops_around(self, offset: int) -> list[Place]:
        """The first line of each loop that `offset` is in, innermost first."""
        return [self.place(start) for start in self.loop_starts(offset)]

    def loop_starts(self, offset: int) -> list[int]:
        """The offset at which each loop around `offset` starts, innermost first."""
        return sorted((start for start, end in self._loops.items() if start <= offset <= end), reverse=True)

    def _index(self, offset: int) -> int:
        return bisect_right(self._instructions, offset, key=lambda instruction: instruction.offset) - 1

    def is_end_of_loop(self, offset: int) -> bool:
        instruction = self._instructions[self._index(offset)]
        return instruction.opcode in _JUMPS and instruction.argval <= offset

    def search_before(self, offset: int) -> int | None:
        """The offset of an `in` on this line or just above it. A thread is never seen inside one, however long."""
        first_line = self.place(offset).line - _LINES_ABOVE
        for instruction in reversed(self._instructions[: self._index(offset)]):
            if instruction.opname == "CONTAINS_OP":
                return instruction.offset if self.place(instruction.offset).line >= first_line else None
        return None

    def native_call(self, offset: int, module: str) -> str | None:
        """The name of the built-in that is called at `offset`, such as `time.sleep`.

        It is `.item` for a method of an unknown object, `()` for an unknown function, `@` for a matrix product, and `+`
        for any other operator.

        Python lets another thread in only at calls and at the end of a loop. So a thread that is seen at an operator is
        inside a library that has let go of the GIL.
        """
        index = self._index(offset)
        instruction = self._instructions[index]
        if instruction.opname.startswith(_OPERATORS):
            is_product = "MATRIX" in instruction.opname or "@" in instruction.argrepr
            return "@" if is_product else "+"
        if not instruction.opname.startswith(_CALLS):
            return None
        loads = self._loads_of_callee(index)
        if not loads:
            return "()"
        if loads[0].opname in _GLOBALS:
            return _global_name(module, [load.argval for load in loads])
        if loads[-1].opname in _ATTRIBUTES:
            return f".{loads[-1].argval}"
        return "()"

    def _loads_of_callee(self, index: int) -> list[_Instruction]:
        """The instructions that load what the call at `index` calls: a name, and then its attributes."""
        call = self._instructions[index]
        loads: list[_Instruction] = []
        for instruction in reversed(self._instructions[:index]):
            if instruction.opname == "EXTENDED_ARG":
                continue
            if not loads:  # still among the arguments, where the names of keywords are loaded as a constant
                is_load = instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST"
                if not is_load or not self._is_in_callee(instruction, call):
                    continue
            loads.append(instruction)
            if instruction.opname not in _ATTRIBUTES:
                break
        return loads[::-1]

    def _is_in_callee(self, load: _Instruction, call: _Instruction) -> bool:
        if sys.version_info >= (3, 11):  # a callee starts where its call does, and no argument can
            return call.start is not None and load.start == call.start
        # Python 3.10 has no columns. But the callee has the slot on the stack that the call's result will have.
        slot = self._depths[load.offset]
        if load.opname not in _ATTRIBUTES:  # an attribute takes the slot of its object, and a name a new one
            slot += 1
        return slot <= self._depths[call.offset] + dis.stack_effect(call.opcode, call.arg)

    @cached_property
    def _depths(self) -> dict[int, int]:
        """The stack's depth before each instruction, by its offset."""
        depths: dict[int, int] = {}
        depth = 0
        for instruction in self._instructions:
            opcode, argument = instruction.opcode, instruction.arg
            depth = depths.setdefault(instruction.offset, depth)
            if opcode in _JUMPS:
                depths.setdefault(instruction.argval, depth + dis.stack_effect(opcode, argument, jump=True))
            depth += dis.stack_effect(opcode, argument, jump=False)
        return depths


_functions: dict[int, Function] = {}  # by id, since code is slow to hash


def function_of(code: CodeType) -> Function:
    """Functions are kept from run to run, as a sweep's runs are short and all meet the same code."""
    function = _functions.get(id(code))
    if function is None:
        if len(_functions) >= _MOST_FUNCTIONS:
            _functions.clear()
        function = _functions[id(code)] = Function(code)
    return function


def _name_by_indentation(code: CodeType) -> str:
    """A qualified name, read from the classes and functions above the code, since Python 3.10 keeps none."""
    names = [code.co_name]
    indentation = None
    for line in reversed(linecache.getlines(code.co_filename)[: code.co_firstlineno]):
        statement = _STATEMENT.match(line)
        if statement is None:
            continue
        margin, keyword, name = statement.groups()
        if indentation is None:  # the code's own first line
            indentation = len(margin)
        elif len(margin) < indentation:
            indentation = len(margin)
            if keyword == "class":
                names.append(name)
            elif keyword == "def":
                names.append(f"{name}.<locals>")
    return ".".join(reversed(names))


def _start_of(instruction: dis.Instruction) -> tuple[int, int] | None:
    """The line and column at which its expression starts."""
    positions = getattr(instruction, "positions", None)
    if positions is None or positions.col_offset is None:
        return None
    return positions.lineno, positions.col_offset


def _global_name(module: str, names: list[str]) -> str:
    """The full name of a global and its attributes. Only a module is named, as any other object could run code."""
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    value = namespace.get(names[0], vars(builtins).get(names[0]))
    if len(names) == 1:
        if type(value) is BuiltinFunctionType and value.__module__ not in (None, "builtins"):
            return f"{str(value.__module__).lstrip('_')}.{names[0]}"
        return names[0]
    if isinstance(value, ModuleType):
        return ".".join((value.__name__, *names[1:]))
    return f".{names[-1]}"
