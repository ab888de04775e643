"""Makes each name of `releases.names` tell the trace when a user's line calls it.

The name is replaced by a wrapper, once, as the package is imported. That of a memoised instruction goes inside the
memo, so a long trace does not pass through it.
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
from kernellang.releases.authorship import PUBLIC_CODE, is_judged
from kernellang.releases.names import NAMES, OWNERS
from kernellang.tensor.memo import memoised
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
            setattr(owners[owner], name, property(_noting(old.fget, by_keyword, 1)))
            continue
        is_memoised = getattr(old, "is_memoised", False)
        new = memoised(_noting(old.__wrapped__, by_keyword, 2)) if is_memoised else _noting(old, by_keyword, 1)
        functools.update_wrapper(new, old)
        for home in (owners[owner], sys.modules[old.__module__]):  # pickle looks for it in the second
            if vars(home).get(name) is old:
                setattr(home, name, new)


def _noting(function: Callable[..., Any], by_keyword: dict[str, Spelling], depth: int) -> Callable[..., Any]:
    """The keyword "" stands for the name itself. The user's frame is `depth` frames up."""
    labels = frozenset(spelling.what for spelling in by_keyword.values())

    @functools.wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        builder = active.get()
        is_open = builder is not None and not labels <= builder.launch.release_check.settled
        if builder and is_open and is_judged(sys._getframe(depth).f_code.co_filename):
            for keyword, spelling in by_keyword.items():
                if not keyword or keyword in kwargs:
                    builder.uses(spelling)
        return function(*args, **kwargs)

    return noted
