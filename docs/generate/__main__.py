"""`python -m docs.generate [PAGE...]` rewrites the generated pages, by default all of them."""

import sys

from docs.generate import FOLDER, PAGES, refreshed
from kernellang.files import write_atomically

for name in sys.argv[1:] or PAGES:
    write_atomically(FOLDER / name, refreshed(name).encode())
