"""Read the text of a resolved config as data. None of it is executed."""

import ast
from collections.abc import Collection
from typing import Any

#: mmengine writes these floats as bare names, and we write them as `float('inf')`.
_FLOATS = 'inf', 'nan'


def parse_settings(text: str, names: Collection[str]) -> dict[str, Any]:
    """The top-level settings with these names. Every other statement is ignored.

    A value that is not made of literals and `dict(...)` is given as `Code`.
    """
    settings = {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if name in names:
                settings[name] = _value(value)
    return settings


class Code:
    """Stands for an expression that was not evaluated."""

    def __init__(self, node: ast.expr) -> None:
        self.text = ast.unparse(node)


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.Name(name) | ast.Call(ast.Name('float'), [ast.Constant(name)], []) if (
            str(name).removeprefix('-') in _FLOATS
        ):
            return float(str(name))
        case ast.UnaryOp(ast.USub(), operand) if isinstance(number := _value(operand), int | float):
            return -number
        case ast.List(items):
            return list(map(_value, items))
        case ast.Tuple(items):
            return tuple(map(_value, items))
        case ast.Call(ast.Name('dict'), [], keywords) if all(word.arg for word in keywords):
            return {word.arg: _value(word.value) for word in keywords}
        case ast.Call(ast.Name('dict'), [ast.Dict() as display], []):
            return _value(display)
        case ast.Dict(keys, values) if all(keys):
            names = [_value(key) for key in keys if key]
            if all(isinstance(name, str | int | float) for name in names):
                return dict(zip(names, map(_value, values), strict=True))
    return Code(node)
