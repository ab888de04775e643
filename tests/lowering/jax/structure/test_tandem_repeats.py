import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lowering.jax.structure.tandem_repeats import Folder


def fold(text):
    """The folded text, with each loop in brackets, and the text that it unfolds to."""
    folder = Folder()
    letters = {folder.add(letter, (ord(letter),)): letter for letter in sorted(set(text))}
    tokens, starts = folder.fold(np.array([folder.known[letter] for letter in text]), np.arange(len(text)))

    def show(token):
        return letters.get(token) or f"({''.join(map(show, folder.bodies[token]))})"

    def unfold(token, start):
        if token in letters:
            assert text[start] == letters[token]
            return letters[token]
        rows = folder.rows[token, start]
        return "".join(unfold(*item) for row in rows for item in zip(folder.bodies[token], row, strict=True))

    return "".join(map(show, tokens)), "".join(map(unfold, tokens, starts))


def test_a_nest_folds_from_the_inside_out():
    assert fold(("a" + ("b" + "cd" * 5 + "e") * 3) * 4)[0] == "(a(b(cd)e))"


def test_the_rows_of_a_triangle_fold_together():
    assert fold("".join("a" + "bc" * row + "d" for row in range(1, 7)))[0] == "(a(bc)d)"


def test_a_triangle_may_start_with_empty_rows():
    text = "".join("a" + "bc" * (row // 2) + "d" for row in range(8))
    assert fold(text) == ("(a(bc)d)", text)


def test_a_loop_begins_where_the_source_does():
    assert fold("xbc" + "abc" * 4 + "aby")[0] == "xbc(abc)aby"


def test_a_body_folds_when_its_first_token_recurs_in_it():
    assert fold("abacd" * 5)[0] == "(abacd)"


pieces = st.recursive(
    st.text("abcd", min_size=1, max_size=3),
    lambda inner: st.builds(
        lambda parts, times: "".join(parts) * times, st.lists(inner, min_size=1), st.integers(1, 4)
    ),
    max_leaves=12,
)


@settings(max_examples=60)
@given(pieces)
def test_folding_loses_nothing(text):
    assert fold(text)[1] == text
