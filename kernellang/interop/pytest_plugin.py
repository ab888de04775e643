"""`pytest --kernellang[=TARGET]` runs a project's NKI tests on kernellang."""

from __future__ import annotations

import os

import pytest

import kernellang as kl
from kernellang.interop.neuron_profile_stand_in import install_neuron_profile_stand_in
from kernellang.interop.torch_stand_ins import install_torch_stand_ins
from kernellang.targets.options import current_options, follow_release

_FLAG = "--kernellang"
_RELEASE_FLAG = "--kernellang-nki"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        _FLAG, nargs="?", const="", metavar="TARGET", help="make `import nki` give kernellang, on that target"
    )
    parser.addoption(_RELEASE_FLAG, metavar="RELEASE", help=f"as {_FLAG}, and refuse what that release of NKI refuses")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    """A conftest.py may import nki, so this comes before any is loaded."""
    known = early_config.known_args_namespace
    if known.kernellang is None and known.kernellang_nki is None:
        return
    name = known.kernellang or ""
    if _FLAG in args and not name.lower().endswith(".toml") and os.path.exists(name.partition("::")[0]):
        # In `pytest --kernellang tests/`, what follows the flag is a path to test.
        args[args.index(_FLAG)] = f"{_FLAG}="
        known.file_or_dir.append(name)
        name = ""
    _install(name, known.kernellang_nki)


def pytest_configure(config: pytest.Config) -> None:
    """A worker of pytest-xdist gets its options only now."""
    if _is_asked_for(config):
        _install(config.getoption(_FLAG), config.getoption(_RELEASE_FLAG))


def _is_asked_for(config: pytest.Config) -> bool:
    return config.getoption(_FLAG) is not None or config.getoption(_RELEASE_FLAG) is not None


def _install(name: str | None, release: str | None) -> None:
    if name:
        os.environ["KERNELLANG_TARGET"] = os.path.abspath(name) if name.lower().endswith(".toml") else name
    try:
        kl.target()
        if release is not None:
            follow_release(release, _RELEASE_FLAG)
    except kl.KernelError as error:
        raise pytest.UsageError(f"{_FLAG}: {error.finding.message}; {error.finding.help}") from None
    kl.install_as_nki()
    install_neuron_profile_stand_in()
    install_torch_stand_ins()


def pytest_report_header(config: pytest.Config) -> str | None:
    if not _is_asked_for(config):
        return None
    release = current_options().nki
    return f"kernellang: nki{f' {release}' if release else ''} runs on {kl.target().name}"
