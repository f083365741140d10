"""Includes and imports run one way."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import treadle

SOURCE = Path(__file__).parents[2] / "src"
PACKAGE = Path(treadle.__file__).parent

# From the bottom up. A part may use its own files, and those of the layers below its own.
SOURCE_LAYERS = [
    {"treadle"},  # the C header
    {"core"},
    {"cpu", "cuda"},
    {"attention", "cache", "glu", "hadamard", "merge", "norm", "rope"},
    {"matmul"},
    {"quantized"},
    {"abi"},
]
PACKAGE_LAYERS = [
    {"treadle"},  # its private modules, and the names that it exports
    {"loading", "reference", "torch"},
    {"bench", "compat", "distributed", "transformers"},
    {"cli"},
    {"__main__"},
]

needs_source = pytest.mark.skipif(not SOURCE.is_dir(), reason="needs the source tree")


def includes():
    """What each file includes of the project, by paths from src/."""
    files = (path for path in SOURCE.rglob("*") if path.suffix in (".h", ".cpp", ".cuh", ".cu"))
    return {
        path.relative_to(SOURCE).as_posix(): re.findall(r'#include "(.*)"', path.read_text("utf-8"))
        for path in files
    }


def imports():
    """What each module imports of the package as it loads, and not in a function."""
    paths = {path: ("treadle", *path.relative_to(PACKAGE).parts) for path in PACKAGE.rglob("*.py")}
    names = {".".join(parts)[:-3].removesuffix(".__init__"): path for path, parts in paths.items()}

    def imported(node, folder):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        start = folder[: len(folder) + 1 - node.level] if node.level else ()
        origin = ".".join(filter(None, (*start, node.module)))
        members = (f"{origin}.{alias.name}" for alias in node.names)
        return [name if name in names or name == "treadle._native" else origin for name in members]

    return {
        name: [
            used
            for node in ast.parse(path.read_bytes()).body
            for used in imported(node, paths[path][:-1])
            if used in names
        ]
        for name, path in names.items()
    }


def folder_of(file):
    return file.partition("/")[0]


def part_of(module):
    name = [*module.split("."), "_"][1]
    return "treadle" if name.startswith("_") and name != "__main__" else name


@pytest.mark.parametrize(
    ("read", "layers", "part"),
    [
        pytest.param(includes, SOURCE_LAYERS, folder_of, id="includes", marks=needs_source),
        pytest.param(imports, PACKAGE_LAYERS, part_of, id="imports"),
    ],
)
def test_nothing_uses_what_is_beside_or_above_it(read, layers, part):
    graph, level = read(), {name: at for at, layer in enumerate(layers) for name in layer}
    assert {part(file) for file in graph} | {"treadle"} == set(level)
    uses = [(file, used) for file in graph for used in graph[file] if part(file) != part(used)]
    assert uses
    assert [(file, used) for file, used in uses if level[part(used)] >= level[part(file)]] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises for a cycle among files


@needs_source
def test_the_back_ends_keep_apart():
    """So that a build without CUDA needs no file of the GPU's, and the reverse."""

    def back_ends(file):
        folders = set(file.split("/")[:-1])
        on_gpu = file.endswith((".cu", ".cuh")) or folders & {"cuda", "sm80", "sm90"}
        return {"gpu"} if on_gpu else folders & {"cpu"}

    for file, headers in includes().items():
        for header in headers:
            assert len(back_ends(file) | back_ends(header)) <= 1, f"{file} includes {header}"
