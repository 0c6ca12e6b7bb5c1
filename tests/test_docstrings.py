"""In a notebook `help()` is the manual: public docstrings are complete, and their examples run."""

import dataclasses
import doctest
import enum
import inspect
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
import jplace.flags
import jplace.testing

NEED_AN_EXAMPLE = """
    DeviceContext DeviceContextPool OffloadStore Place PreferredMemory configure copy copy_async
    create_engine estimate_memory explain_oom find_batch_size is_out_of_memory memory_limit
    memory_report memory_stats offload open_safetensors place_guard place_of place_outputs prefetch
    put to_numpy track_memory assert_no_leak assert_on
""".split()  # noqa: SIM905


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "jplace"


def members_of(cls):
    """The public methods and properties that jplace defines, each with the class that does."""
    for owner in filter(is_ours, cls.__mro__):
        for name, value in vars(owner).items():
            is_routine = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
            if not name.startswith("_") and (is_routine or isinstance(value, property)):
                yield f"{owner.__name__}.{name}", owner, getattr(owner, name)


def classes_given_by(value):
    """Those in a result's annotation, or in those of a class's public fields."""
    if inspect.isclass(value):
        hints = [h for n, h in inspect.get_annotations(value).items() if not n.startswith("_")]
    else:
        value = inspect.unwrap(value.fget if isinstance(value, property) else value)
        hints = [value.__annotations__.get("return")]
    scope = vars(sys.modules[value.__module__])
    found = (scope.get(word) for word in re.findall(r"\w+", str(hints)))
    return [each for each in found if inspect.isclass(each) and is_ours(each)]


EXPORTED = {
    name: getattr(module, name)
    for module in (jplace, jplace.testing, jplace.flags)
    for name in module.__all__
}


def reachable():
    """All that is exported, the classes of its results, and the members of both."""
    found, owners, todo = {}, {}, list(EXPORTED.items())
    while todo:
        name, value = todo.pop()
        if name not in found:
            found[name] = value
            todo += [(cls.__name__, cls) for cls in classes_given_by(value)]
            for member, owner, each in members_of(value) if inspect.isclass(value) else ():
                owners[member] = owner
                todo.append((member, each))
    return dict(sorted(found.items())), owners


PUBLIC, OWNERS = reachable()


def docstring(name):
    """An override with no docstring has that of its base, as in `help()`."""
    value = PUBLIC[name]
    return (
        inspect.cleandoc(value.__doc__ or "") if inspect.isclass(value) else inspect.getdoc(value)
    )


def section(text, title):
    match = re.search(rf"^{title}:\n((?:  .*\n?|\n)+)", text, re.MULTILINE)
    return match[1] if match else ""


def entries(text, title):
    """The names before the colons, as in `a: ...`, `a, b: ...` and `*args: ...`."""
    heads = re.findall(r"^  ([\w*][\w*, ]*):", section(text, title), re.MULTILINE)
    return {name for head in heads for name in re.findall(r"\w+", head)}


def parameters(name):
    value = PUBLIC[name]
    if isinstance(value, property):
        return []
    if not inspect.isclass(value):
        takes_self = name in OWNERS and inspect.isfunction(
            inspect.getattr_static(OWNERS[name], name.partition(".")[2])
        )
        return list(inspect.signature(value).parameters)[takes_self:]
    is_built_by_users = name in EXPORTED and not issubclass(value, BaseException | enum.Enum)
    if not is_built_by_users or name in ("Operator", "Var"):  # An engine makes those two.
        return []
    return list(inspect.signature(value).parameters)


def fields(cls):
    names = [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    if issubclass(cls, enum.Enum):
        names = list(cls.__members__)
    return [name for name in getattr(cls, "_fields", names) if not name.startswith("_")]


def gives_a_result(value):
    if inspect.isclass(value) or isinstance(value, property):  # A property's summary says what.
        return False
    result = str(inspect.signature(value).return_annotation)
    return not re.fullmatch(
        r"None|[\w.]+\[None(Type)?(, None)*\]", result
    )  # A block that gives nothing.


@pytest.mark.parametrize("name", PUBLIC)
def test_it_gives_its_arguments_and_its_result(name):
    value, text = PUBLIC[name], docstring(name)
    assert text, "It has no docstring."
    own_fields = fields(value) if inspect.isclass(value) else []
    described = entries(text, "Args") | entries(text, "Attributes")
    missing = [f"Attributes: {each}" for each in own_fields if each not in described]
    arguments = [each for each in parameters(name) if each not in own_fields]
    missing += [f"Args: {each}" for each in arguments if each not in entries(text, "Args")]
    if gives_a_result(value) and not (section(text, "Returns") or section(text, "Yields")):
        missing.append("Returns:")
    if (name in NEED_AN_EXAMPLE or section(text, "Example")) and ">>>" not in section(
        text, "Example"
    ):
        missing.append("Example: in doctest form")
    assert not missing
    assert entries(text, "Args") <= {*parameters(name), *own_fields}, "It has no such argument."


def test_what_calls_return_counts_as_public():
    assert PUBLIC.keys() >= {
        *NEED_AN_EXAMPLE,
        "MemoryEstimate.holders",
        "MemoryHolder.to_dict",
        "MemoryTrack.plot",
        "OffloadPlan.plot",
        "OffloadStats",
        "Prefetcher.close",
        "ProgramHolder",
    }


@pytest.mark.parametrize("name", [name for name in PUBLIC if ">>>" in (PUBLIC[name].__doc__ or "")])
def test_its_example_runs(name, tmp_path, monkeypatch):
    """In this process, so on whatever the suite has: a GPU may be real, and the only one."""
    monkeypatch.chdir(tmp_path)
    before = dict(jplace.settings()), jplace.current_place()
    scope = {"jax": jax, "jnp": jnp, "np": np, "jplace": jplace}
    example = doctest.DocTestParser().get_doctest(docstring(name), scope, name, None, None)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(example, out=report.append).failed, "".join(report)
    assert (dict(jplace.settings()), jplace.current_place()) == before, "Later tests would see it."
