"""Running a custom block's code, which a saved model carries in `config.block_code`.

The code is imported under a private package name, with `cramming_sas.model` bound to the modules beside this one. It
therefore runs the same in training and in a saved model where cramming-sas is not installed.
"""

import builtins
import hashlib
import importlib
import json
import linecache
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from .blocks import PRIVATE_PACKAGE_PREFIX, Block
from .configuration import SasConfig

# transformers imports a saved model's copy of this module only with trust_remote_code=True.
IS_TRUSTED_COPY = __name__.startswith("transformers_modules.")
PUBLIC_MODULES = "attention blocks checks configuration context convolution layers position_embeddings".split()  # noqa: SIM905

BlockCode = dict[str, list[str]]  # the lines of each file, by relative path; the first file has the class

loaded_blocks: dict[str, tuple[type[Block], str, BlockCode]] = {}  # the class, its name and its code, by text hash


def _compute_text_hash(class_name: str, code: BlockCode) -> str:
    return hashlib.sha256(json.dumps([class_name, sorted(code.values())]).encode()).hexdigest()[:16]


def get_block_class(config: SasConfig) -> type[Block]:
    if config.block_code is None:
        return Block.registry[config.block]
    class_name = config.block_class
    code = dict(config.block_code)
    if not IS_TRUSTED_COPY and _compute_text_hash(class_name, code) not in loaded_blocks:
        raise ValueError(f"The block '{config.block}' is custom code, which needs trust_remote_code=True.")
    return load_block_code(class_name, code)


def load_block_code(class_name: str, code: BlockCode, root: Path | None = None) -> type[Block]:
    """Run `code`, unless it has already run. `root` is its directory, for tracebacks."""
    text_hash = _compute_text_hash(class_name, code)
    if text_hash not in loaded_blocks:
        # Each copy of this module has its own Block class, and so needs its own package.
        importer = _CodeImporter(f"{PRIVATE_PACKAGE_PREFIX}{text_hash}_{id(Block):x}", code, root)
        sys.meta_path.insert(0, importer)
        module = importlib.import_module(f"{importer.package}.{next(iter(importer.paths))}")
        names = [name for name, value in vars(module).items() if isinstance(value, type) and issubclass(value, Block)]
        if class_name not in names:
            raise TypeError(f"it has no subclass of Block named {class_name}, only: {', '.join(names) or 'none'}.")
        block_class = getattr(module, class_name)
        block_class.name = vars(block_class).get("name") or class_name
        loaded_blocks[text_hash] = block_class, class_name, code
    return loaded_blocks[text_hash][0]


class _CodeImporter(MetaPathFinder, Loader):
    def __init__(self, package: str, code: BlockCode, root: Path | None) -> None:
        self.package = package
        self.code = code
        self.root = root or Path(package)
        stems = {path: path.removesuffix(".py").removesuffix("/__init__") for path in code}
        self.paths = {stem.replace(".", "_").replace("/", "."): path for path, stem in stems.items()}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, relative_name = name.partition(".")
        if package != self.package or (relative_name and not self._has_module(relative_name)):
            return None
        return ModuleSpec(name, self, is_package=self.paths.get(relative_name, "__init__.py").endswith("__init__.py"))

    def exec_module(self, module: ModuleType) -> None:
        if path := self.paths.get(module.__name__.partition(".")[2]):
            filename = str(self.root / path)
            lines = [f"{line}\n" for line in self.code[path]]
            linecache.cache[filename] = sum(map(len, lines)), None, lines, filename
            vars(module).update(__file__=filename, __builtins__=vars(builtins) | {"__import__": self._import_name})
            exec(compile("".join(lines), filename, "exec"), vars(module))

    def _has_module(self, name: str) -> bool:
        return any(f"{module_name}.".startswith(f"{name}.") for module_name in self.paths)

    def _import_name(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> Any:
        top_name = name.partition(".")[0]
        if not level and top_name == "cramming_sas":
            return _import_public_name(name, fromlist or ())
        if not level and self._has_module(top_name):
            module = __import__(f"{self.package}.{name}", fromlist=fromlist or ())
            return module if fromlist else sys.modules[f"{self.package}.{top_name}"]
        return __import__(name, globals, locals, fromlist or (), level)


def _import_public_name(name: str, fromlist: Sequence[str]) -> Any:
    modules = {each: importlib.import_module(f".{each}", __package__) for each in PUBLIC_MODULES}
    members = {key: value for module in modules.values() for key, value in vars(module).items() if key[0] != "_"}
    top = SimpleNamespace(model=SimpleNamespace(**members | modules))
    targets = {"cramming_sas": top, "cramming_sas.model": top.model}
    targets |= {f"cramming_sas.model.{each}": module for each, module in modules.items()}
    if name not in targets or (name == "cramming_sas" and set(fromlist) - {"model"}):
        raise ImportError(f"a block is saved with its model, so it can import only cramming_sas.model, not {name}.")
    return targets[name] if fromlist else top
