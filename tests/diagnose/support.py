import re
from pathlib import Path


def line_of(module, comment):
    """The file and number of the line that ends in `comment`."""
    path = Path(module.__file__)
    lines = path.read_text().splitlines()
    (number,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"  # {comment}"))
    return f"{path.name}:{number}"


def note_in(text):
    _, heading, note = text.partition("jplace: where the memory is")
    assert heading, text
    return note


def first_line_in(text):
    return re.search(r"\w+\.py:\d+", note_in(text))[0]


def ways_in(text):
    return [way.strip() for way in note_in(text).partition("\nWays out")[2].split("\n- ")[1:]]
