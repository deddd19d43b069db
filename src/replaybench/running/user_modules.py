"""Telling the user's own modules from installed libraries."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from replaybench.files import is_installed


def would_be_users(package: str) -> bool:
    """Without importing it, since a library may be slow to load or be missing on purpose."""
    if package in sys.modules:
        return is_users(package)
    spec = importlib.util.find_spec(package)
    return (
        spec is not None
        and _if_users(spec.origin or next(iter(spec.submodule_search_locations or ()), None)) is not None
    )


def is_users(module_name: str) -> bool:
    return module_name == "__main__" or module_name not in sys.modules or bool(users_path(sys.modules[module_name]))


def users_path(module: object) -> Path | None:
    """The source of a module that is not installed. For a package without `__init__.py`, its folder."""
    members = vars(module) if isinstance(module, ModuleType) else {}
    return _if_users(members.get("__file__") or next(iter(members.get("__path__") or ()), None))


def _if_users(location: object) -> Path | None:
    if not isinstance(location, str) or not (path := Path(location)).is_absolute() or is_installed(path):
        return None
    return path if path.suffix == ".py" or path.is_dir() else None
