"""Mutation testing: change each offset, mask and scale of the kernels in turn, and list the changes that no test fails.

Usage: python -m tests.kernels.mutate_kernels [FUNCTION...]
"""

import ast
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = "tests/kernels/test_indexing.py"
# Mutations that cannot change a result, as (function, expression).
EQUIVALENT_MUTATIONS = {
    ("compute_normal_distribution", "x < 0"),  # both branches are 0.5 at 0
}


def list_mutations(source):
    """Yield (function name, node, replacement): an operand dropped, a bound moved by one, or a mask ignored."""
    for function in ast.parse(source).body:
        if not any("triton.jit" in ast.unparse(each) for each in getattr(function, "decorator_list", [])):
            continue
        for node in (node for statement in function.body for node in ast.walk(statement)):
            if isinstance(node, ast.BinOp):
                is_scaled_on_left = isinstance(node.left, ast.Constant) and isinstance(node.op, ast.Mult)
                yield function.name, node, ast.unparse(node.right if is_scaled_on_left else node.left)
            elif isinstance(node, ast.AugAssign):
                yield function.name, node, "pass"
            elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt):
                yield function.name, node, f"{ast.unparse(node.left)} <= {ast.unparse(node.comparators[0])}"
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "tl.where":
                yield function.name, node, ast.unparse(node.args[1])


def apply_mutation(source, node, replacement):
    lines = source.encode().splitlines(keepends=True)
    start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
    end = sum(map(len, lines[: node.end_lineno - 1])) + node.end_col_offset
    replacement = replacement if isinstance(node, ast.stmt) else f"({replacement})"
    return (source.encode()[:start] + replacement.encode() + source.encode()[end:]).decode()


class FailuresFirst:
    """A pytest plugin that runs first the tests that failed on the latest mutations."""

    def __init__(self, path):
        self.path = path

    def pytest_collection_modifyitems(self, items):
        recency = {name: index for index, name in enumerate(self.path.read_text().splitlines())}
        items.sort(key=lambda item: -recency.get(item.nodeid, -1))

    def pytest_runtest_logreport(self, report):
        if report.failed:
            with self.path.open("a") as file:
                print(report.nodeid, file=file)


def run_tests(failures_path):
    import pytest

    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os._exit(pytest.main(["-x", "--tb=no", "--assert=plain", TESTS], [FailuresFirst(failures_path)]))


def do_tests_pass(failures_path):
    process = multiprocessing.get_context("fork").Process(target=run_tests, args=(failures_path,))
    process.start()
    process.join()
    return process.exitcode == 0


def main(*function_names):
    with tempfile.TemporaryDirectory() as directory:
        for name in "cramming_sas", "configs", "tests":
            shutil.copytree(ROOT / name, Path(directory, name), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", directory)
        os.chdir(directory)
        sys.path.insert(0, directory)
        sys.dont_write_bytecode = True
        os.environ.update(TRITON_INTERPRET="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", OMP_NUM_THREADS="1")
        del sys.modules["tests"], sys.modules["tests.kernels"]
        import tests.helpers  # noqa: F401  # before forking, since it imports torch; it does not import the kernels

        failures_path = Path(directory, "failures.txt")
        failures_path.touch()
        assert do_tests_pass(failures_path), "The tests fail without a mutation."
        mutation_count = survivor_count = 0
        for path in sorted(Path("cramming_sas/kernels").glob("*.py")):
            source = path.read_text()
            for name, node, replacement in list_mutations(source):
                if (name, ast.unparse(node)) in EQUIVALENT_MUTATIONS or name not in (function_names or [name]):
                    continue
                path.write_text(apply_mutation(source, node, replacement))
                mutation_count += 1
                if do_tests_pass(failures_path):
                    survivor_count += 1
                    print(f"{path}:{node.lineno}: {name}: {ast.unparse(node)} -> {replacement}", flush=True)
            path.write_text(source)
    print(f"{survivor_count} of {mutation_count} mutations pass the tests.")
    return bool(survivor_count)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
