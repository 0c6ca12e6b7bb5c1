"""C expressions for comparisons and for floating-point and integer instructions."""

from .syntax import FLOATS, width

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
ORDER = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ORDER |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
MATH = {"sqrt": "sqrt", "ex2": "exp2", "lg2": "log2", "sin": "sin", "cos": "cos", "tanh": "tanh"}


def compare(test, kind, a, b):
    unordered = f"({a} != {a} || {b} != {b})"
    if test in ("nan", "num"):
        return "!" * (test == "num") + unordered
    if kind in FLOATS and len(test) == 3:
        return f"{unordered} || {a} {ORDER[test[:2]]} {b}"
    return f"{a} {ORDER[test]} {b}" + f" && !{unordered}" * (kind in FLOATS and test == "ne")


def floating(name, modifiers, kind, v):
    f = "" if kind == "f64" else "f"
    if name in ("fma", "mad") and "rm" in modifiers and f:  # exp() relies on rounding down.
        exact = f"((double){v[0]} * {v[1]} + {v[2]})"
        return f"(float){exact} > {exact} ? __builtin_nextafterf({exact}, -1e38f) : {exact}"
    if name in OPERATORS:
        return f"{v[0]} {OPERATORS[name]} {v[1]}"
    if name in ("min", "max"):
        nan = f"{v[0]} != {v[0]} || {v[1]} != {v[1]} ? {v[0]} + {v[1]} : " * ("NaN" in modifiers)
        return f"{nan}__builtin_f{name}{f}({v[0]}, {v[1]})"
    if name in ("neg", "rcp", "rsqrt"):
        return {"neg": "-", "rcp": "1 / ", "rsqrt": f"1 / __builtin_sqrt{f}"}[name] + f"({v[0]})"
    function = (MATH | {"fma": "fma", "mad": "fma", "abs": "fabs", "copysign": "copysign"})[name]
    return f"__builtin_{function}{f}({', '.join(v[::-1] if name == 'copysign' else v)})"


def integral(name, modifiers, kind, v, counts):
    bits, a, signed = width(kind), v[0], kind[0] == "s"
    if "cc" in modifiers or "sat" in modifiers or (name == "prmt" and len(modifiers) > 1):
        raise NotImplementedError
    if name in ("mul", "mad"):
        high = f"(({kind[0]}{2 * bits}){a} * {v[1]} >> {bits})"
        product = high if "hi" in modifiers else f"(u64){a} * {v[1]}"
        return product + (f" + {v[2]}" if name == "mad" else "")
    if name in ("div", "rem"):
        minus_one = f"{v[1]} == -1 ? {'-' + a if name == 'div' else 0} : " * signed
        return f"{v[1]} == 0 ? -1 : {minus_one}{a} {'/' if name == 'div' else '%'} {v[1]}"
    if name in OPERATORS:
        return f"{a} {OPERATORS[name]} {v[1]}"
    if name in ("min", "max"):
        return f"{a} {'<' if name == 'min' else '>'} {v[1]} ? {a} : {v[1]}"
    if name in ("shl", "shr"):
        beyond = f"{a} >> {bits - 1}" if signed and name == "shr" else 0
        return (
            f"{counts[1]} >= {bits} ? {beyond} : {a} {'<<' if name == 'shl' else '>>'} {counts[1]}"
        )
    if name == "shf":
        n = f"({v[2]} & 31)" if "wrap" in modifiers else f"({v[2]} > 32 ? 32 : {v[2]})"
        return f"((u64){v[1]} << 32 | {a}) " + (f"<< {n} >> 32" if "l" in modifiers else f">> {n}")
    if name == "bfe":
        field = f"((u64){a} >> {counts[1]} << (64 - {counts[2]}))"
        return f"{counts[2]} ? ({kind[0]}64){field} >> (64 - {counts[2]}) : 0"
    if name == "bfi":
        mask = f"(((1UL << {counts[3]}) - 1) << {counts[2]})"
        return f"({v[1]} & ~{mask}) | ({a} << {counts[2]} & {mask})"
    return {
        "not": f"~{a}",
        "neg": f"-{a}",
        "abs": f"{a} < 0 ? -{a} : {a}",
        "popc": f"__builtin_popcountl({a})",
        "clz": f"{a} ? __builtin_clzl({a}) - {64 - bits} : {bits}",
        "prmt": f"permute({', '.join(v)})",
    }[name]
