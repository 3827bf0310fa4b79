"""Writes the C++ through which a family calls the programs and functions of a file in kernels/.

    def scale(x: Rows, bias: T.Optional[Row], gain: T.float32)

    struct Scale {
      jit::Operand x{};
      jit::Operand bias{};
      double gain{};
      void launch(jit::Executor& executor) const { ... }
    };

What a tensor can tell gets no field: whether it is given, its element type, and its sizes.
"""

import re
from collections.abc import Iterator, Mapping

from .builder import Parameter
from .expressions import DType, Expr, text_of
from .functions import Function
from .program import PrimFunc
from .text import Symbol, names_in

_CALL = re.compile(r"\b(?=(ceildiv|select|min|max)\()")
_STRUCT = """
struct {name} {{
  {fields}

  void configure(const auto& chosen) {{
    options = chosen.options();
    {settings}
  }}

  void launch(jit::Executor& executor) const {{
    jit::Call call(kProgram);
    call.bind(options);
    {steps}
    executor.launch(call);
  }}

  static constexpr std::array<KnobRange, {count}> kKnobs{{{{{knobs}}}}};
  static constexpr jit::Program kProgram{{"{program.name}", R"ir({program.ir})ir"}};
}};"""


def header(module: str, members: Mapping[str, object]) -> str:
    """`members` are the module's globals. Its integers in capitals are exported too."""
    functions = [each for each in members.values() if isinstance(each, Function)]
    lines = [f"// Generated from kernels/{module}.py.", "#pragma once", ""]
    lines += ['#include "jit/executor.h"', "", f"namespace tlt::kernels::{module} {{", ""]
    for name, value in members.items():
        if name.isupper() and type(value) is int:
            lines.append(f"inline constexpr int k{_camel(name)} = {value};")
    lines += map(_function, functions)
    table = ", ".join(f"&k{_camel(each.python.__name__)}" for each in functions)
    lines.append(f"inline constexpr std::array<const jit::Function*, {len(functions)}> kFunctions")
    lines.append(f"    {{{table}}};")
    for program in members.values():
        if isinstance(program, PrimFunc):
            lines.append(_Struct(program).text())
    return "\n".join([*lines, "", "}", ""])


def _camel(name: str) -> str:
    return name.title().replace("_", "")


def _field(name: object, dtype: object, default: object = "") -> str:
    kind = {"bool": "bool", "type": "DType", "float32": "double"}.get(str(dtype), "int64_t")
    return f"{kind} {name}{{{default}}};"


def _function(function: Function) -> str:
    builder, ir = function.define()
    kinds = [
        "Tensor" if each.shape else "Real" if DType(each.dtype).is_float else "Integer"
        for each in builder.parameters
    ]
    if len(kinds) > 1:
        raise SystemExit(f"`{builder.name}` has {len(kinds)} typed parameters. Give it one.")
    fields = f'"{builder.name}", R"ir({ir})ir", jit::Function::Takes::{[*kinds, "Nothing"][0]}'
    return f"inline constexpr jit::Function k{_camel(builder.name)}{{{fields}}};"


def _symbol(value: object) -> str | None:
    name = value.name if isinstance(value, Expr) else None
    return name.hint if isinstance(name, Symbol) else None


class _Struct:
    def __init__(self, program: PrimFunc) -> None:
        self.program = program
        self.tensors = [each for each in program.parameters if each.shape]
        self.scalars = [each for each in program.parameters if not each.shape]
        self.operands = [each for each in self.tensors if each.role == "argument"]
        self.constants = [each for each in program.symbols if each.keyword == "const"]

    def value(self, name: str | None) -> str:
        """A symbol, from the tensors that tell it, or else from its own field."""
        typed = [f"&{each.name}" for each in self.operands if _symbol(each.dtype) == name]
        if typed:
            return f"jit::dtype_of({{{', '.join(typed)}}})"
        for tensor in self.operands:
            if _symbol(tensor.presence) == name:
                return f"{tensor.name}.is_given()"
            for dimension, size in enumerate(tensor.shape):
                if _symbol(size) == name:
                    return f"{tensor.name}.sizes[{dimension}]"
        return str(name)

    def spell(self, value: object) -> str:
        """Sizes are never negative, so C++ divides them as the IR does."""
        pieces = (x if isinstance(x, str) else self.value(x.hint) for x in text_of(value))
        return _CALL.sub("jit::", "".join(pieces)).replace("//", "/")

    def fields(self) -> Iterator[str]:
        yield from (f"jit::Operand {each.name}{{}};" for each in self.operands)
        yield from (f"jit::Functions {name}{{}};" for name in self.program.functions)
        yield from (_field(each.name, each.dtype) for each in self.scalars)
        sizes = [size for each in self.tensors if each not in self.operands for size in each.shape]
        needed = {name.hint for size in sizes for name in names_in(text_of(size))}
        for each in self.program.symbols:
            is_needed = each in self.constants or each.hint in needed
            if is_needed and self.value(each.hint) == each.hint:
                yield _field(each.hint, each.dtype, *each.choices[:1])
        yield "Options options{};"

    def added(self, each: Parameter) -> str:
        if not each.shape:
            kind = "real" if DType(each.dtype).is_float else "integer"
            return f"call.add_scalar({{.{kind} = {each.name}}});"
        if each in self.operands:
            checked = f'.required("{each.name}")' if each.presence is True else ""
            return f"call.add_tensor({each.name}{checked});"
        dtype = self.spell(each.dtype) if _symbol(each.dtype) else f'*dtype_named("{each.dtype}")'
        sizes = ", ".join(map(self.spell, each.shape))
        rows = "Aligned" if _symbol(each.strides[-1]) else "Packed"
        made = f"executor.workspace({dtype}, {{{sizes}}}, jit::Rows::{rows})"
        return f"call.add_tensor(({self.spell(each.presence)}) ? {made} : jit::Operand{{}});"

    def text(self) -> str:
        steps = [f'call.bind("{each.hint}", {self.value(each.hint)});' for each in self.constants]
        steps += map(self.added, self.program.parameters)
        steps += (f'call.bind("{name}", {name});' for name in self.program.functions)
        knobs = [each for each in self.constants if each.choices]
        return _STRUCT.format(
            program=self.program,
            name=_camel(self.program.name),
            fields="\n  ".join(self.fields()),
            steps="\n    ".join(steps),
            settings="\n    ".join(f"{each.hint} = chosen.{each.hint};" for each in knobs),
            count=len(knobs),
            knobs=", ".join(f'{{"{x.hint}", {min(x.choices)}, {max(x.choices)}}}' for x in knobs),
        )
