import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parent.parent


def imports():
    """Each module's imports from this package, wherever in the file they stand."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in ROOT.glob("tta_plugin/**/*.py")
    }
    modules = {name.removesuffix(".__init__") for name in files}
    graph = {}
    for name, path in files.items():
        found = graph[name.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                found |= {
                    f"{source}.{alias.name}" if f"{source}.{alias.name}" in modules else source
                    for alias in node.names
                }
    return graph


def test_nothing_imports_in_a_circle():
    graph = imports()
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_an_adapter_knows_neither_the_loop_nor_the_data():
    used = set().union(
        *(found for name, found in imports().items() if name.startswith("tta_plugin.adapters"))
    )
    assert not {name for name in used if name.startswith(("tta_plugin.stream", "tta_plugin.data"))}
