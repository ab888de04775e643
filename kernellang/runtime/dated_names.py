"""Makes each name of `releases.names` tell the trace when a user's line calls it.

As the package is imported, the name is replaced by a wrapper. A memoised instruction has a wrapper already, and is
only told its spelling, so the commonest calls get no further frame.
"""

from __future__ import annotations

import collections
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from kernellang.releases import Spelling
from kernellang.releases.authorship import PUBLIC_CODE
from kernellang.releases.names import NAMES, OWNERS
from kernellang.tracing.builder import active


def date_names() -> None:
    owners = {name: pkgutil.resolve_name(path) for name, path in OWNERS.items()}
    for owner in owners.values():
        public = (value for name, value in vars(owner).items() if not name.startswith("_"))
        PUBLIC_CODE.update(id(inspect.unwrap(each).__code__) for each in public if inspect.isfunction(each))
    spellings: dict[tuple[str, str], dict[str, Spelling]] = collections.defaultdict(dict)
    for row in NAMES:
        for name in row.names:
            spellings[row.owner, name].update((each, row.spelling(name, each)) for each in row.keywords or [""])
    for (owner, name), by_keyword in spellings.items():
        old = vars(owners[owner])[name]
        if isinstance(old, property):
            assert old.fget is not None
            setattr(owners[owner], name, property(_noting(old.fget, by_keyword)))
        elif hasattr(old, "spellings") and [*by_keyword] == [""]:
            old.spellings.append(by_keyword[""])
        else:
            new = _noting(old, by_keyword)
            for home in (owners[owner], sys.modules[old.__module__]):  # pickle looks for it in the second
                if vars(home).get(name) is old:
                    setattr(home, name, new)


def _noting(function: Callable[..., Any], by_keyword: dict[str, Spelling]) -> Callable[..., Any]:
    """The keyword "" stands for the name itself."""
    pairs = tuple(by_keyword.items())

    @functools.wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        if (builder := active.get()) is not None:
            for keyword, spelling in pairs:
                if spelling.what not in builder.settled and (not keyword or keyword in kwargs):
                    builder.is_called_as(spelling, sys._getframe(1))
        return function(*args, **kwargs)

    return noted
