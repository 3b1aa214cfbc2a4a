"""Checks the source against the claims of docs/architecture.md."""

import ast
import importlib
import re
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(
        path.read_text("utf-8")
    )
    for path in (ROOT / "sknbn").rglob("*.py")
}


def read_layers():
    """Return the packages in each row of the page's first table, from the top."""
    rows = re.findall(r"^\| *\d+ *\|([^|]*)\|", PAGE, re.MULTILINE)
    return [re.findall(r"`(\w+)`", row) for row in rows]


def list_imports(module):
    """Yield what a module imports, inside its functions too."""
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = module.split(".")[: -node.level] if node.level else []
            source = ".".join([*parts, *filter(None, [node.module])])
            for alias in node.names:
                inner = f"{source}.{alias.name}"
                options = inner, f"{inner}.__init__", f"{source}.__init__"
                yield next((name for name in options if name in SOURCES), source)


DEPTHS = {name: depth for depth, row in enumerate(read_layers()) for name in row}
IMPORTS = nx.DiGraph(
    (module, imported) for module in SOURCES for imported in list_imports(module)
)


def get_package(module):
    return module.split(".")[1]


def find_foreign_writes(tree):
    """Yield each expression that may set or delete another object's fitted state."""

    def is_foreign(node):
        return ast.unparse(node) != "self"

    def is_foreign_state(node):
        """Match `other.fitted_`, `other.__dict__`, `vars(other)` and their items."""
        while isinstance(node, ast.Subscript):
            node = node.value
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "vars":
            return is_foreign(node.args[0])
        is_state = isinstance(node, ast.Attribute) and (
            node.attr == "__dict__" or re.fullmatch(r"[a-z]\w*_", node.attr)
        )
        return is_state and is_foreign(node.value)

    for node in ast.walk(tree):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            is_write = is_foreign_state(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            mutators = "update", "pop", "append", "extend", "clear", "setdefault"
            is_write = node.func.attr in mutators and is_foreign_state(node.func.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            is_setter = ast.unparse(node.func) in ("setattr", "delattr")
            is_write = is_setter and is_foreign(node.args[0])
        else:
            continue
        if is_write:
            yield ast.unparse(node)


def test_every_package_has_a_layer():
    assert set(DEPTHS) == {*map(get_package, SOURCES)}


def test_imports_have_no_cycle():
    assert IMPORTS.number_of_edges() > len(SOURCES)
    assert list(nx.simple_cycles(IMPORTS)) == []


def test_packages_import_only_from_lower_layers():
    edges = IMPORTS.subgraph(SOURCES).edges
    packages = {(get_package(a), get_package(b)) for a, b in edges}
    assert [(a, b) for a, b in packages if a != b and DEPTHS[a] >= DEPTHS[b]] == []


def test_layers_below_data_do_not_import_pandas():
    pandas = [name for name in IMPORTS if name.split(".")[0] == "pandas"]
    users = set().union(*(nx.ancestors(IMPORTS, name) for name in pandas))
    assert [m for m in users if DEPTHS[get_package(m)] > DEPTHS["_data"]] == []


def test_only_the_policy_selects_approximate_inference():
    users = IMPORTS.predecessors("sknbn._inference.approximate.engine")
    assert list(users) == ["sknbn._inference.policy"]


def test_no_object_writes_fitted_state_of_another():
    writes = [
        (module, write)
        for module, tree in SOURCES.items()
        for write in find_foreign_writes(tree)
    ]
    # These two fill an object that the same method has just constructed.
    assert sorted(writes) == [
        ("sknbn._base", "duplicate.__dict__.update(attributes)"),
        ("sknbn._base", "model.__dict__.update(attributes)"),
    ]


@pytest.mark.parametrize(
    "statement",
    [
        "teacher.schema_ = schema",
        "self.teacher_.dag_is_given_ = False",
        "members[-1].hidden_, x = [], 1",
        "for model.n_iter_ in range(3): pass",
        "model.n_iter_ += 1",
        "model.counts_[0][1] = 0",
        "model.errors_.update(errors)",
        "del model.search_",
        "setattr(model, name, 1)",
        "vars(model)['dag_'] = dag",
        "model.__dict__.pop('search_')",
    ],
)
def test_find_foreign_writes_detects_statement(statement):
    assert len(list(find_foreign_writes(ast.parse(statement)))) == 1


def test_no_module_reads_private_attributes_of_unrelated_classes():
    for module, tree in SOURCES.items():
        private = {
            node.attr
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute)
            and node.attr[0] == "_" != node.attr[-1]
            and ast.unparse(node.value) not in ("self", "cls", "super()")
        }
        members = vars(importlib.import_module(module.removesuffix(".__init__")))
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                private -= set(dir(members[node.name]))
        assert private <= {"_replace", "_fields"}, module  # of named tuples


def test_page_names_only_existing_files_and_classes():
    paths = {path.as_posix() for path in ROOT.glob("[set]*/**/*.py")}
    for name in re.findall(r"`([\w/]+\.py)`", PAGE):
        assert any(path.endswith(f"/{name}") for path in paths), name
    classes = {
        node.name
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    }
    assert set(re.findall(r"`([A-Z][a-z]+[A-Za-z]*)`", PAGE)) <= classes
