"""Tells a released script from an edited copy, without running it."""

import ast
import hashlib
from pathlib import Path
from typing import Any

# Of the scripts at the commits that released formats 1 to 4.
DIGESTS = {
    "3282931": "1c9078279695 16b964d96562 dece100310c3 bee8e17d9448",
    "235c349": "1cff4c16fe01 ebc317bc879e 3faebcedca14 9dd4a53e35ce 22cc0b2a7766",
    "362b253": "8b764eb0d58f ebe166f33b2c 003d7618e167 32ca6dc50605 22c2e315bee0 45fece84a2e2",
    "053f600": "9ce9d47cf385 742ade4bd883 dfb8a5ac91e5 5ca277b57884 dcba2017789c 8501afb9e7b8",
}


def is_released(path: Path) -> bool:
    try:
        code = outline(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError):
        return False
    return digest(code) in " ".join(DIGESTS.values()).split()


def digest(code: Any) -> str:
    return hashlib.sha256(ascii(code).encode()).hexdigest()[:12]


def outline(node: Any) -> Any:
    """A syntax tree without its docstrings. Unlike ast.dump, it is the same in every Python."""
    if isinstance(node, list):
        return [outline(x) for x in node if not is_inert(x)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, outline(x)) for name, x in sorted(ast.iter_fields(node))]
    return type(node).__name__, [(name, x) for name, x in fields if x is not None and x != []]


def is_inert(node: Any) -> bool:
    """A docstring, or an empty piece of an f-string, which only some Pythons keep."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Constant) and node.value == ""
