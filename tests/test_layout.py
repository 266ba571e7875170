"""What import-linter cannot see of the package's layout."""

import ast
from collections import defaultdict

from tests.support.recorded import ROOT


def test_no_package_reaches_into_anothers_private_names():
    owners, reached = defaultdict(set), set()
    for path in (ROOT / "la_neuron").rglob("*.py"):
        package = path.parent.relative_to(ROOT)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                    owners[name].add(package)
                case ast.Attribute(ast.Name("self" | "cls") | ast.Call(ast.Name("super")), name):
                    owners[name].add(package)
                case ast.Attribute(_, name) | ast.alias(name) if name.startswith("_") and not name.endswith("__"):
                    reached.add((package, name))
    reached = {(package, name) for package, name in reached if name not in ("_replace", "_asdict")}  # of a NamedTuple
    assert [(package, name) for package, name in reached if owners[name] and package not in owners[name]] == []
