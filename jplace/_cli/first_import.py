"""For `jplace run`: the moment at which the program first imports a package that is loaded already.

Python runs no code for such an import. So the package is out of `sys.modules` until then, as it
would be under plain Python, and a finder puts it back.
"""

import copy
import sys
from collections.abc import Callable, Collection
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType


def watch(packages: Collection[str], callback: Callable[[str], None]) -> None:
    """Calls `callback` with a package's name, inside the first import of it or its modules."""
    for package in packages:
        sys.meta_path.insert(0, _Hidden(package, callback))


class _Hidden(Loader):
    def __init__(self, package: str, callback: Callable[[str], None]) -> None:
        self._package, self._callback = package, callback
        names = [name for name in list(sys.modules) if name.partition(".")[0] == package]
        self._modules = {name: sys.modules.pop(name) for name in names}
        self._spec = self._modules[package].__spec__

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._package or self._spec is None:
            return None
        spec = copy.copy(self._spec)
        spec.loader = self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            sys.modules.update(self._modules)
            self._callback(self._package)
        return self._modules[self._package]

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec  # The import has just replaced it with the copy.
