"""Writes docs/api.md from the signatures and docstrings of the public names. `make api` runs it."""

import ast
import dataclasses
import functools
import importlib
import inspect
import itertools
import pkgutil
import re
import textwrap
from pathlib import Path

from support import ROOT

PAGE = ROOT / "docs" / "api.md"
HEAD = """# Python API

<!-- `make api` writes this page from the docstrings. Edit those. -->

[Working from Python](python.md) and [Writing a workload](own-workloads.md) are the guides.
Examples assume `import headrace`, `import numpy as np` and the names on this page.
`headrace workloads NAME` lists a built-in workload's parameters."""
FURTHER = {
    "headrace.workload": ["BlockTable", "Room"],
    "headrace.outputs": ["Reduction"],
    "headrace.source": ["Source", "Variable"],
    "headrace.importers.trajectory": ["import_trajectory"],
    "headrace.importers.molecules": ["import_molecules"],
    "headrace.importers.raster": ["import_raster"],
}
"""Public names that their modules do not list in `__all__`, or list among internal ones."""
WITH_EXAMPLES = ("headrace", "headrace.molecular", "headrace.testing")
"""Tests run the examples of these modules."""
OTHERS = ("headrace.report", "headrace.flows", "headrace.tasks")
_TITLES = {"Args": "argument", "Raises": "raises"}


def page():
    listed = {module: importlib.import_module(module).__all__ for module in (*WITH_EXAMPLES, *OTHERS)}
    parts = [HEAD]
    for module, names in (listed | FURTHER).items():
        things = {name: pkgutil.resolve_name(f"{module}:{name}") for name in names}
        things = {name: inspect.unwrap(getattr(thing, "fn", thing)) for name, thing in things.items()}
        parts.append(f"## {module}")
        for name in sorted(things, key=lambda name: (name[0].isupper(), name)):
            if inspect.isclass(things[name]):
                parts += _class(name, things[name], module in WITH_EXAMPLES)
            elif inspect.isfunction(things[name]):
                parts += [f"### {name}", f"`{name}{_signature(things[name])}`"]
                parts += _docstring(things[name].__doc__, module in WITH_EXAMPLES)
    return "\n\n".join(parts) + "\n"


def _class(name, cls, with_example):
    body, parts = _definition(cls).body, [f"### {name}"]
    members = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    for guarded in (node for node in body if isinstance(node, ast.If)):  # Such as `if TYPE_CHECKING`.
        members |= {node.name: node for node in guarded.body if isinstance(node, ast.FunctionDef)}
    if "__init__" in members or dataclasses.is_dataclass(cls):
        parts.append(f"`{name}{_signature(cls)}`")
    fields = [
        (field.target.id, after.value.value)
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    ]
    described = _docstring(cls.__doc__, with_example)
    examples = [part for part in described if part.startswith("```")]
    parts += [part for part in described if part not in examples]
    parts += [_table("field", fields)] * bool(fields) + examples
    for member, node in members.items():
        if not member.startswith("_") and (text := ast.get_docstring(node)):
            parts.append(f"#### {name}.{member}")
            if not any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
                parts.append(f"`{member}({_parameters(node)})`")
            parts += _docstring(text, with_example=False)
    return parts


@functools.cache
def _parsed(file):
    return ast.parse(Path(file).read_text("utf-8"))


def _definition(thing):
    """The last of that name, which follows its overloads."""
    body = _parsed(inspect.getfile(thing)).body
    return [node for node in body if getattr(node, "name", None) == thing.__name__][-1]


def _signature(thing):
    """Defaults as the source writes them, so that the page is the same under every version of Python."""
    node = _definition(thing)
    if isinstance(node, ast.FunctionDef):
        return f"({_parameters(node)})"
    if dataclasses.is_dataclass(thing):
        defaults = {each.target.id: each.value for each in node.body if isinstance(each, ast.AnnAssign)}
        names = [field.name for field in dataclasses.fields(thing)]
        return f"({', '.join(name + _default(defaults.get(name)) for name in names)})"
    return f"({_parameters(next(each for each in node.body if getattr(each, 'name', '') == '__init__'))})"


def _default(node):
    text = "" if node is None else ast.unparse(node)
    if text.startswith("field("):
        keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
        text = (
            f"{keywords['default_factory']}()" if "default_factory" in keywords else keywords.get("default")
        )
    return f"={text.replace('dict()', '{}')}" if text else ""


def _parameters(function):
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args))


def _docstring(text, with_example):
    prose, *sections = re.split(
        r"^(Args|Returns|Yields|Raises|Example):\n", inspect.cleandoc(text), flags=re.M
    )
    parts = [prose.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        content = textwrap.dedent(indented).strip()
        if title in _TITLES:
            entries = [entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", content)]
            parts.append(_table(_TITLES[title], entries))
        elif title != "Example":
            parts.append(f"**{title}:** {' '.join(content.split())}")
        elif with_example:
            parts.append(f"```{'pycon' if content.startswith('>>>') else 'python'}\n{content}\n```")
    return parts


def _table(title, entries):
    rows = [f"| `{name}` | " + " ".join(text.split()).replace("|", r"\|") + " |" for name, text in entries]
    return "\n".join([f"| {title} | {'when' if title == 'raises' else 'meaning'} |", "|---|---|", *rows])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
