"""Translates a PTX module: its globals and its kernels."""

import re

from .kernel import Translator
from .syntax import VARIABLE, identifier, items


def shared_variables(text):
    """Shared addresses are offsets. Arrays of open size go last."""
    symbols, end = {}, 0
    for bits, name, length in sorted(
        re.findall(r"\.shared " + VARIABLE, text), key=lambda v: not v[2]
    ):
        symbols[name] = f"{end}UL"
        end += (int(bits) // 8 * int(length or 1) + 127) // 128 * 128
    return symbols


def translate(ptx):
    ptx = re.sub(r"[ \t]+", " ", re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.M))
    kernel = re.compile(r"\.entry ([\w$]+) ?\((.*?)\)[^{]*\{(.*?\n)\n\}", re.S)
    outside, code, symbols = kernel.sub("", ptx), ['#include "ptx.h"'], {}
    for bits, name, length, initial in re.findall(
        r"\.(?:global|const) " + VARIABLE + r"(?: = \{?([^};]*)\}?)?;", outside
    ):
        data, initial = "data_" + identifier(name), re.sub(r"\b0[fd]", "0x", initial)
        code.append(f"static _Alignas(256) u{bits} {data}[{length or 1}] = {{{initial}}};")
        code.append(f"const Global global_{identifier(name)} = {{{data}, sizeof {data}}};")
        symbols[name] = f"(u64){data}"
    for name, parameters, body in kernel.findall(ptx):
        translator, sizes = Translator(symbols | shared_variables(outside + body)), []
        for parameter in filter(str.strip, parameters.split(",")):
            bits = re.search(r"\.[busf](\d+)", parameter)[1]
            label, length = re.search(r"([\w$]+)(?:\[(\d+)\])?\s*$", parameter).groups()
            translator.symbols[label] = f"(u64)(b->parameters + {sum(sizes)})"
            sizes.append(int(bits) // 8 * int(length or 1))
        lines = []
        for text in body.split(";"):
            text = " ".join(text.split())
            while match := re.match(r"[{}] ?|([\w$]+): ?", text):
                text = text[match.end() :]
                if text.startswith(".branchtargets "):
                    translator.jump_tables[match[1]] = items(text.partition(" ")[2])
                elif match[1]:
                    lines.append(f"{identifier(match[1])}:;")
            lines += [translator.statement(text)] if text else []
        name, meetings = identifier(name), translator.meetings
        fields = "".join(f"u64 {r}; " for r in sorted(translator.registers)) + " ".join(
            translator.locals
        )
        cases = "".join(f"case {n}: goto resume_{n}; " for n in range(1, meetings + 1))
        code += [
            f"typedef struct {{ {fields} }} Registers_{name};",
            f"{'static' if meetings else 'INLINE'} int",
            f"thread_{name}(Block* b, Thread* t, Registers_{name}* r) {{",
            f"switch (t->resume) {{ {cases} }}",
            *lines,
            "return DONE; }",
            f"RUN_{'TOGETHER' if meetings else 'APART'}({name}, Registers_{name})",
            f"static const int sizes_{name}[] = {{{', '.join(map(str, sizes))}}};",
            f"const Kernel kernel_{name} = {{run_{name}, {len(sizes)}, sizes_{name}}};",
        ]
    return "\n".join(code)
