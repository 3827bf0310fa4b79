"""Rewrites a function so that its statements go through a `Frame`.

    if i < n:                     for side in frame.branches(frame.read("i", i) < n, False):
        x = a[i]          ->          if side:
                                          x = frame.assign("x", a[frame.read("i", i)])

Line numbers are kept, so tracebacks and the IR's locations point into the author's file.
"""

import ast
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from .errors import TraceError

_FRAME = "__frame__"


def rewrite(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function on the same globals and closure, with a `Frame` as its first argument.

    The others are passed by position, each as one value: `*args` as a tuple, `**kwargs` as a dict.
    """
    definition = parse(function)
    original = function.__code__
    parameters = list(inspect.signature(function).parameters)
    rewriter = _Rewriter({*original.co_varnames, *original.co_cellvars}, parameters)
    body = rewriter.statements(definition.body)

    # The outer function makes the closure's variables free in the inner one.
    module = ast.parse(
        f"def outer({', '.join(original.co_freevars)}):\n"
        f"    def inner({', '.join([_FRAME, *parameters])}): pass"
    )
    outer: Any = module.body[0]
    outer.body[0].body = body
    ast.fix_missing_locations(module)
    code = _inner_code(_inner_code(compile(module, original.co_filename, "exec")))
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(
        code.replace(co_name=original.co_name), function.__globals__, closure=closure
    )


def _inner_code(code: CodeType) -> CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def parse(function: Callable[..., Any]) -> ast.FunctionDef:
    problem = f"{function!r} has no source to read. Use `def`, in a file or a notebook."
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise TraceError(problem)
    try:
        lines, first_line = inspect.getsourcelines(function.__code__)
    except OSError:
        raise TraceError(problem) from None
    is_indented = lines[0][0].isspace()
    module = ast.parse(("if True:\n" if is_indented else "\n") + "".join(lines))
    ast.increment_lineno(module, first_line - 2)
    return next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))


def own_nodes(nodes: Iterable[ast.AST], *closed: type) -> Iterator[ast.AST]:
    """These nodes and those below them, without entering a nested function or a `closed` node."""
    for node in nodes:
        yield node
        if not isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Lambda, *closed)):
            yield from own_nodes(ast.iter_child_nodes(node), *closed)


def _contains(body: Sequence[ast.stmt], *jumps: type) -> bool:
    """Whether statements jump in the loop around them."""
    return any(isinstance(node, jumps) for node in own_nodes(body, ast.For, ast.While))


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def _frame(method: str, *arguments: ast.expr | str | bool) -> ast.Call:
    nodes = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in arguments]
    return ast.Call(ast.Attribute(_load(_FRAME), method, ast.Load()), nodes, [])


def _lambda(body: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(
        ast.arguments([], list(map(ast.arg, parameters)), None, [], [], None, []), body
    )


def _refuse(feature: str, remedy: str) -> ast.stmt:
    """Raises when it runs, so that a branch which Python skips may hold anything."""
    return ast.Expr(_frame("refuse", feature, remedy))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, variables: set[str], parameters: Sequence[str] = ()) -> None:
        self._variables = variables
        self._parameters = parameters
        self._temporaries = (f"__temporary_{n}__" for n in itertools.count())
        self._loops: list[str] = []  # The variables that hold the `Loop`s around this statement.

    def statements(self, body: Iterable[ast.stmt]) -> list[ast.stmt]:
        rewritten: list[ast.stmt] = []
        tail = rewritten
        may_have_jumped = False
        for statement in body:
            if may_have_jumped:
                guard = _at(statement, ast.If(self._of_loop("goes_on"), [ast.Pass()], []))
                tail.append(guard)
                tail = guard.body
            may_have_jumped = _contains([statement], ast.Break, ast.Continue)
            result = self.visit(statement)
            tail += (_at(statement, x) for x in (result if isinstance(result, list) else [result]))
        return rewritten

    def _of_loop(self, attribute: str) -> ast.expr:
        return ast.Attribute(_load(self._loops[-1]), attribute, ast.Load())

    def _assign(self, target: ast.expr, value: ast.expr) -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            return [ast.Assign([_store(target.id)], _frame("assign", target.id, value))]
        if isinstance(target, ast.Subscript):
            return [ast.Assign([self.visit(target)], value)]
        if not isinstance(target, ast.Tuple | ast.List):
            return [_refuse(f"assigning to `{ast.unparse(target)}`", "Use a variable.")]
        holders: list[ast.expr] = []
        assignments: list[ast.stmt] = []
        for item in target.elts:
            temporary = next(self._temporaries)
            if isinstance(item, ast.Starred):
                holders.append(ast.Starred(_store(temporary), ast.Store()))
                assignments += self._assign(item.value, _load(temporary))
            else:
                holders.append(_store(temporary))
                assignments += self._assign(item, _load(temporary))
        return [
            ast.Assign([ast.Tuple(holders, ast.Store())], _frame("unpack", value)),
            *assignments,
        ]

    # Statements

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        value = self.visit(node.value)
        if len(node.targets) == 1:
            return self._assign(node.targets[0], value)
        temporary = next(self._temporaries)
        first = ast.Assign([_store(temporary)], _frame("freeze", value))
        return [first, *(s for x in node.targets for s in self._assign(x, _load(temporary)))]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if isinstance(node.target, ast.Subscript):
            return self.generic_visit(node)
        old = (
            self.visit(_load(node.target.id)) if isinstance(node.target, ast.Name) else node.target
        )
        return self._assign(node.target, ast.BinOp(old, node.op, self.visit(node.value)))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            name = ast.unparse(node.target)
            if name not in self._parameters:
                return ast.Pass()
            declared = _frame("declare", name, self.visit(node.annotation), _load(name))
            return ast.Assign([_store(name)], declared)
        value = _frame("annotated", self.visit(node.annotation), self.visit(node.value))
        return self._assign(node.target, value)

    def visit_If(self, node: ast.If) -> ast.stmt:
        side = next(self._temporaries)
        sides = _frame("branches", self.visit(node.test), bool(node.orelse))
        choice = ast.If(_load(side), self.statements(node.body), self.statements(node.orelse))
        return ast.For(_store(side), sides, [choice], [])

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        match node.iter:
            case ast.Call(func=ast.Name(id="range"), args=arguments):
                values = _frame("range", *map(self.visit, arguments))
            case _:
                values = self.visit(node.iter)
        item = next(self._temporaries)
        return self._loop(node, values, item, self._assign(node.target, _load(item)))

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        is_endless = isinstance(node.test, ast.Constant) and bool(node.test.value)
        if is_endless and not any(
            isinstance(x, ast.Break) or getattr(x, "attr", None) == "loop_break"
            for x in own_nodes(node.body)
        ):
            return [_refuse("a `while` that never ends", "Give it a test or a `break`.")]
        test = ast.Constant(True) if is_endless else self.visit(node.test)
        values = _frame("repeat", _lambda(test), is_endless)
        return self._loop(node, values, next(self._temporaries), [])

    def _loop(
        self, node: ast.For | ast.While, values: ast.expr, item: str, first: list[ast.stmt]
    ) -> list[ast.stmt]:
        if node.orelse and _contains(node.body, ast.Break):
            return [_refuse("`else` after a loop with a `break`", "Set a T.alloc_var in the loop.")]
        loop = next(self._temporaries)
        self._loops.append(loop)
        body = first + self.statements(node.body)
        self._loops.pop()
        return [
            ast.Assign([_store(loop)], _frame("loop", values)),
            ast.For(_store(item), _load(loop), body, []),
            *self.statements(node.orelse),
        ]

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return ast.Expr(ast.Call(self._of_loop("jump"), [ast.Constant(ast.unparse(node))], []))

    visit_Continue = visit_Break

    def visit_With(self, node: ast.With) -> ast.stmt:
        body = self.statements(node.body)
        for item in reversed(node.items):
            entered = next(self._temporaries)
            if item.optional_vars is not None:
                body = self._assign(item.optional_vars, _load(entered)) + body
            body = [ast.With([ast.withitem(self.visit(item.context_expr), _store(entered))], body)]
        return body[0]

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = node.msg or ast.Constant(f"`{ast.unparse(node.test)}` is false")
        return ast.Expr(_frame("asserted", _lambda(self.visit(node.test)), _lambda(message)))

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Return(_frame("returned", *([self.visit(node.value)] if node.value else [])))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> ast.stmt:
        """A nested definition is plain Python, unless its own decorator says otherwise."""
        return node

    visit_ClassDef = visit_FunctionDef

    # Expressions

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_watched = isinstance(node.ctx, ast.Load) and node.id in self._variables
        return _at(node, _frame("read", node.id, node)) if is_watched else node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return ast.NamedExpr(node.target, _frame("assign", node.target.id, self.visit(node.value)))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        test, yes, no = map(self.visit, (node.test, node.body, node.orelse))
        return _frame("choose", test, _lambda(yes), _lambda(no))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        method = "both" if isinstance(node.op, ast.And) else "either"
        result: ast.expr = self.visit(node.values[0])
        for operand in node.values[1:]:
            result = _frame(method, result, _lambda(self.visit(operand)))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _frame("negate", self.visit(node.operand))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        links: list[ast.expr] = []
        for operator, operand in zip(node.ops, node.comparators, strict=True):
            comparison = _lambda(ast.Compare(_load("a"), [operator], [_load("b")]), "a", "b")
            links.append(ast.Tuple([comparison, _lambda(self.visit(operand))], ast.Load()))
        return _frame("compare", self.visit(node.left), *links)

    def _visit_scope(self, node: ast.expr) -> ast.AST:
        """The variables of a lambda or a comprehension hide the function's."""
        own = {x.arg for x in ast.walk(node) if isinstance(x, ast.arg)}
        own |= {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and _is_stored(x)}
        return _Rewriter(self._variables - own).generic_visit(node)

    visit_Lambda = visit_GeneratorExp = _visit_scope
    visit_ListComp = visit_SetComp = visit_DictComp = _visit_scope


def _is_stored(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def _at(original: ast.stmt | ast.expr, node: Any) -> Any:
    """Puts a new node on the first line of the one that it replaces."""
    if not hasattr(node, "lineno") and hasattr(original, "lineno"):
        node.lineno = node.end_lineno = original.lineno
        node.col_offset = node.end_col_offset = original.col_offset
    return node


def annotations_of(function: Callable[..., object]) -> dict[str, object]:
    """Evaluates postponed annotations in the scope that holds the `def`."""
    frame = inspect.currentframe()
    while frame is not None and function.__code__ not in frame.f_code.co_consts:
        frame = frame.f_back
    scope = frame.f_locals if frame else {}
    annotations = dict(function.__annotations__)
    for name, annotation in annotations.items():
        if type(annotation) is str:  # A DType is a string too.
            with suppress(NameError):  # It may be only for a type checker.
                annotations[name] = eval(annotation, function.__globals__, scope)
    annotations.pop("return", None)
    return annotations
