"""What a function's bytecode says of an offset: its line, the loop around it, and the built-in that it calls.

A function that is written in C has no frame, so its name has to be read from the call.
"""

import builtins
import dis
import linecache
import re
import sys
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from types import BuiltinFunctionType, CodeType, ModuleType

from lightning_prof._origins import library_of
from lightning_prof.report.lines import Place
from lightning_prof.sampler.places import place_at

_CALLS = ("CALL", "PRECALL")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "STORE_SUBSCR", "STORE_SLICE")
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_STATEMENT = re.compile(r"(\s*)(?:(?:async )?(class|def) (\w+)|[\w@])")
_LINES_ABOVE = 3
_RESUME = dis.opmap.get("RESUME")


class Function:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.file, self.name = code.co_filename, code.co_name
        self.qualified_name: str = getattr(code, "co_qualname", None) or _name_by_indentation(code)
        self.library = library_of(self.file)
        self._places: dict[int, Place] = {}

    @cached_property
    def _owner(self) -> str:
        """A comprehension or a lambda is part of the function around it, so that one line is one place."""
        return next((name for name in self.qualified_name.split(".")[::-1] if not name.startswith("<")), "<module>")

    def place(self, offset: int) -> Place:
        if offset not in self._places:
            # Some jumps have no line of their own, and belong to the one before them.
            lines = [line for start, _, line in self.code.co_lines() if start <= offset and line]
            self._places[offset] = place_at(self.file, lines[-1] if lines else self.code.co_firstlineno, self._owner)
        return self._places[offset]

    def is_entered_at(self, offset: int) -> bool:
        """Whether the function has yet to do anything, so that the time before belongs to its caller."""
        return offset < 0 or self.code.co_code[offset] == _RESUME

    @cached_property
    def _instructions(self) -> list[dis.Instruction]:
        return list(dis.get_instructions(self.code))

    @cached_property
    def _loops(self) -> dict[int, int]:
        """The offset at which each loop ends, by the one at which it starts."""
        # From Python 3.12 on, exception handlers come last and jump back into the function, which makes no loop.
        body = takewhile(lambda one: one.opname != "PUSH_EXC_INFO" or sys.version_info < (3, 12), self._instructions)
        return {one.argval: one.offset for one in body if one.opcode in _JUMPS and one.argval <= one.offset}

    def loops_around(self, offset: int) -> list[Place]:
        """The first line of each, innermost first."""
        starts = [start for start, end in self._loops.items() if start <= offset <= end]
        return [self.place(start) for start in sorted(starts, reverse=True)]

    def _index(self, offset: int) -> int:
        return bisect_right(self._instructions, offset, key=lambda one: one.offset) - 1

    def is_end_of_loop(self, offset: int) -> bool:
        instruction = self._instructions[self._index(offset)]
        return instruction.opcode in _JUMPS and instruction.argval <= offset

    def search_before(self, offset: int) -> int | None:
        """The offset of an `in` on this line or just above it. A thread is never seen inside one, however long."""
        first_line = self.place(offset).line - _LINES_ABOVE
        searches = (
            one.offset for one in self._instructions[: self._index(offset)][::-1] if one.opname == "CONTAINS_OP"
        )
        found = next(searches, None)
        return found if found is not None and self.place(found).line >= first_line else None

    def native_call(self, offset: int, module: str) -> str | None:
        """Such as `time.sleep`, `.item` for a method of an unknown object, `@`, or `+` for any other operator.

        Python lets another thread in only at calls and at the end of a loop. So a thread that is seen at an operator is
        inside a library that has let go of the GIL.
        """
        index = self._index(offset)
        instruction = self._instructions[index]
        if instruction.opname.startswith(_OPERATORS):
            return "@" if "MATRIX" in instruction.opname or "@" in instruction.argrepr else "+"
        if not instruction.opname.startswith(_CALLS):
            return None
        loads = list(self._loads_of_callee(index))[::-1]
        if not loads:
            return "()"
        if loads[0].opname not in _GLOBALS:
            return f".{loads[-1].argval}" if loads[-1].opname in _ATTRIBUTES else "()"
        return _global_name(module, [load.argval for load in loads])

    def _loads_of_callee(self, index: int) -> Iterator[dis.Instruction]:
        """From the last attribute back to the name."""
        call, is_found = self._instructions[index], False
        for one in reversed(self._instructions[:index]):
            is_load = one.opname.startswith("LOAD_") and one.opname != "LOAD_CONST"  # as keywords' names are loaded
            is_found = is_found or (is_load and self._is_in_callee(one, call))
            if is_found and one.opname != "EXTENDED_ARG":
                yield one
                if one.opname not in _ATTRIBUTES:
                    return

    def _is_in_callee(self, load: dis.Instruction, call: dis.Instruction) -> bool:
        if sys.version_info >= (3, 11):  # a callee starts where its call does, and no argument can
            return _start_of(call) is not None and _start_of(load) == _start_of(call)
        # Python 3.10 has no columns. But the callee has the slot on the stack that the call's result will have.
        slot = self._depths[load.offset] + (load.opname not in _ATTRIBUTES)
        return slot <= self._depths[call.offset] + dis.stack_effect(call.opcode, call.arg)

    @cached_property
    def _depths(self) -> dict[int, int]:
        """The stack's depth before each instruction, by its offset."""
        depths, depth = dict[int, int](), 0
        for one in self._instructions:
            depth = depths.setdefault(one.offset, depth)
            if one.opcode in _JUMPS:
                depths.setdefault(one.argval, depth + dis.stack_effect(one.opcode, one.arg, jump=True))
            depth += dis.stack_effect(one.opcode, one.arg, jump=False)
        return depths


def _name_by_indentation(code: CodeType) -> str:
    """Python 3.10 keeps no qualified name, so it is read from the classes and functions above."""
    names, indentation = [code.co_name], sys.maxsize
    for line in reversed(linecache.getlines(code.co_filename)[: code.co_firstlineno]):
        if (opening := _STATEMENT.match(line)) and len(opening[1]) < indentation:
            if opening[2] and indentation != sys.maxsize:
                names.append(opening[3] if opening[2] == "class" else f"{opening[3]}.<locals>")
            indentation = len(opening[1])
    return ".".join(reversed(names))


def _start_of(instruction: dis.Instruction) -> tuple[int, int] | None:
    positions = getattr(instruction, "positions", None)
    return None if positions is None or positions.col_offset is None else (positions.lineno, positions.col_offset)


def _global_name(module: str, names: list[str]) -> str:
    """Follow `names` through modules only, as any other object could run code when asked for an attribute."""
    value = getattr(sys.modules.get(module), "__dict__", {}).get(names[0], vars(builtins).get(names[0]))
    if len(names) == 1:
        home = value.__module__ if type(value) is BuiltinFunctionType else None
        return names[0] if home in (None, "builtins") else f"{str(home).lstrip('_')}.{names[0]}"
    if isinstance(value, ModuleType):
        return ".".join((value.__name__, *names[1:]))
    return f".{names[-1]}"
