"""Turning a function's annotations into types, including those written for type checkers only."""

import ast
import inspect
import linecache
import typing
from collections.abc import Iterator, Mapping
from types import SimpleNamespace, UnionType
from typing import Annotated, Any

from toolpost.basics.errors import UsageError
from toolpost.tools.context import Context

_UNRESOLVED = (NameError, TypeError, SyntaxError, AttributeError)


class Resolver:
    """Resolves annotations among a module's globals and the names around a declaration."""

    def __init__(self, module: dict[str, Any], namespace: Mapping[str, Any]) -> None:
        self._module = module
        self._names = dict(namespace)

    def resolve(self, annotation: Any) -> Any:
        """A missing name is imported as the module's `if TYPE_CHECKING:` block would import it."""
        while True:
            try:
                return self._evaluate(annotation)
            except NameError as error:
                if self._import(error.name or ""):
                    continue
                problem = str(error)
            except _UNRESOLVED as error:
                problem = str(error)
            raise UsageError(f"the annotation {annotation!r} cannot be resolved: {problem}")

    def resolve_parameter(self, annotation: Any) -> Any:
        """As `resolve`, but the `Deps` of `Context[Deps]` need not exist when the program runs."""
        if is_context(annotation):
            return Context
        if isinstance(annotation, str):
            bare = _without_deps(annotation)
            if bare is not None and is_context(self.resolve(bare)):
                return Context
        return self.resolve(annotation)

    def _evaluate(self, annotation: Any) -> Any:
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return typing.get_type_hints(holder, self._module, self._names, include_extras=True)["it"]

    def _import(self, name: str) -> bool:
        """False if the module has no such import."""
        if name in self._names:
            return False
        statements = list(_guarded_imports(self._module, name))
        if not statements and name == "Context":  # a notebook has no source to look in
            self._names[name] = Context
            return True
        scope = {"__name__": self._module.get("__name__")}
        scope["__package__"] = self._module.get("__package__")
        for statement in statements:
            try:
                exec(statement, scope, self._names)
            except Exception as error:
                raise UsageError(
                    f"it needs {name} when the program runs, but `{statement}` under "
                    f"TYPE_CHECKING fails ({type(error).__name__}: {error}). "
                    f"Move {name} to a module that can be imported here"
                ) from None
        return bool(statements)


def _guarded_imports(module: dict[str, Any], name: str) -> Iterator[str]:
    """The imports of that one name under `if TYPE_CHECKING:`, each as a statement of its own."""
    lines = linecache.getlines(module.get("__file__") or "", module)
    for block in ast.walk(ast.parse("".join(lines))):
        if not (isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING")):
            continue
        for statement in block.body:
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                continue
            for alias in list(statement.names):
                if (alias.asname or alias.name.partition(".")[0]) == name:
                    statement.names = [alias]
                    yield ast.unparse(statement)


class _DepsRemover(ast.NodeTransformer):
    found = False

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if ast.unparse(node.value).rpartition(".")[2] != "Context":
            return self.generic_visit(node)
        self.found = True
        return node.value


def _without_deps(annotation: str) -> str | None:
    """The annotation with `Context` for each `Context[...]`, if it has any."""
    remover = _DepsRemover()
    try:
        tree = remover.visit(ast.parse(annotation, mode="eval"))
    except SyntaxError:
        return None
    return ast.unparse(tree) if remover.found else None


def is_union(hint: Any) -> bool:
    return typing.get_origin(hint) in (typing.Union, UnionType)


def is_context(hint: Any) -> bool:
    """Whether this is `Context` or `Context[Deps]`, perhaps optional, annotated or aliased."""
    if typing.get_origin(hint) is Annotated:
        return is_context(typing.get_args(hint)[0])
    if is_union(hint):
        return any(map(is_context, typing.get_args(hint)))
    if type(hint).__name__ == "TypeAliasType":
        return is_context(hint.__value__)
    kind = typing.get_origin(hint) or hint
    return inspect.isclass(kind) and issubclass(kind, Context)


def notes_on(hint: Any) -> list[Any]:
    """What `Annotated` says of a type, or of the `X` in `X | None`."""
    if typing.get_origin(hint) is Annotated:
        inner, *notes = typing.get_args(hint)
        return [*notes_on(inner), *notes]
    members = [member for member in typing.get_args(hint) if member is not type(None)]
    if is_union(hint) and len(members) == 1:
        return notes_on(members[0])
    return []
