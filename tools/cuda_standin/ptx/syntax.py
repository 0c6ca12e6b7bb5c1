"""PTX's types, names and operand lists."""

import re

FLOATS = {"f16": 16, "bf16": 16, "f32": 32, "f64": 64}
TYPE = re.compile(r"pred|[bus](8|16|32|64)|(b?f16)(x2)?|f32|f64")
VARIABLE = r"(?:\.align \d+ )?\.\w*?(\d+) ([\w$]+)(?:\[(\d*)\])?"


def width(kind):
    return 8 if kind == "pred" else 32 if kind.endswith("x2") else int(re.search(r"\d+", kind)[0])


def integer(kind):
    return ("s" if kind[0] == "s" else "u") + str(width(kind))


def identifier(name):
    return re.sub(r"\W", "_", name)


def items(text):
    return [item.strip() for item in re.findall(r"\{[^}]*\}|[^,\s][^,]*", text)]
