"""`pytest --kernellang[=TARGET]` runs a project's NKI tests on kernellang."""

from __future__ import annotations

import os

import pytest

import kernellang as kl
from kernellang.interop.torch_xla_stand_in import install_torch_xla_stand_in

_FLAG = "--kernellang"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        _FLAG, nargs="?", const="", metavar="TARGET", help="make `import nki` give kernellang, on that target"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    """A conftest.py may import nki, so this comes before any is loaded."""
    known = early_config.known_args_namespace
    name = known.kernellang
    if name is None:
        return
    if _FLAG in args and not name.lower().endswith(".toml") and os.path.exists(name.partition("::")[0]):
        # In `pytest --kernellang tests/`, what follows the flag is a path to test.
        args[args.index(_FLAG)] = f"{_FLAG}="
        known.file_or_dir.append(name)
        name = ""
    _install(name)


def pytest_configure(config: pytest.Config) -> None:
    """A worker of pytest-xdist gets its options only now."""
    if config.getoption(_FLAG) is not None:
        _install(config.getoption(_FLAG))


def _install(name: str) -> None:
    if name:
        os.environ["KERNELLANG_TARGET"] = os.path.abspath(name) if name.lower().endswith(".toml") else name
    try:
        kl.target()
    except kl.KernelError as error:
        raise pytest.UsageError(f"{_FLAG}: {error.finding.message}; {error.finding.help}") from None
    kl.install_as_nki()
    install_torch_xla_stand_in()


def pytest_report_header(config: pytest.Config) -> str | None:
    return None if config.getoption(_FLAG) is None else f"kernellang: nki runs on {kl.target().name}"
