"""Seeded damage to texts, bytes and JSON, for the tests of the parsers."""

import copy
import re

ODD_WORDS = [
    *["", "0", "1", "-1", "3", "65", "4097", "0x", "0xffffffff", "1e308", "1e-320", "inf", "nan", "0.5", "true"],
    *["9" * 20, "9" * 5000, "[", "{", "[" * 2000, "[]", "{}", '"', '""', "=", "#", "$", "\0", "\n", "\f", "²", "٣"],
]
ODD_VALUES = [None, True, 0, 1, -1, 7, 1 << 40, 1 << 70, 0.5, float("nan"), float("inf"), "", "x", [], [[]], [0], {}]


def damaged_bytes(random, whole):
    start = random.randrange(len(whole))
    stop = start + random.choice([0, 1, 1, 1, 1, 4, len(whole)])
    return whole[:start] + random.randbytes(random.choice([0, 1, 1, 1, 4])) + whole[stop:]


def damaged_text(random, text):
    """The bytes of a text with one word or number replaced, or with a few bytes changed."""
    if random.random() < 0.2:
        return damaged_bytes(random, text.encode())
    words = list(re.finditer(random.choice([r"\w+|\S", r"\b[0-9][\w.]*|[0-9]+"]), text))
    old, other = random.choices(words or list(re.finditer(r"\S", text)), k=2)
    new = random.choice(ODD_WORDS) if random.random() < 0.7 else other[0]
    return (text[: old.start()] + new + text[old.end() :]).encode()


def damaged_tree(random, tree):
    """A copy of JSON's lists and dicts with one item replaced, dropped or repeated."""
    tree = holder = copy.deepcopy(tree)
    while True:
        key = random.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(holder[key], list | dict) or not holder[key] or random.random() < 0.15:
            break
        holder = holder[key]
    match random.randrange(8):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.append(holder[key])
        case _:
            holder[key] = random.choice(ODD_VALUES)
    return tree
