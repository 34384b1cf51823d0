"""Imports run one way."""

import ast
from pathlib import Path

import gpusampler

LAYERS = [
    {"checks", "launchers", "misuse"},
    {"backends", "schedules"},
    {"streams", "formats"},
    {"arrays"},
    {"runtime", "items", "tokens"},
    {"batching", "blend", "classic"},
    {"deals"},
    {"samplers", "analysis"},
    {"previews", "trainers", "selfcheck"},
    {"deepspeed", "lightning", "__init__"},
    {"cli"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package, part, *_ = [*f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split("."), ""]
                if package == "gpusampler":
                    yield part if part in LEVEL else "__init__"


def test_each_part_imports_only_lower_ones():
    root, upward = Path(gpusampler.__file__).parent, []
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        upward += [
            (str(path), part) for part in imported_parts(path) if part != own and LEVEL[part] >= LEVEL[own]
        ]
    assert upward == []
