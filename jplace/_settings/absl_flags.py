"""The settings as absl flags, for `jplace.flags` and for the command line."""

from collections.abc import Callable, Collection
from typing import Any

from absl import flags

from jplace._base.errors import JplaceError, SettingsError
from jplace._settings.state import Rank, Setting, update
from jplace._settings.table import FRACTION, TABLE, parse_switch

_MODULE = "jplace.flags"


class Parser(flags.ArgumentParser):  # type: ignore[type-arg]
    """Lets absl use one of jplace's parsers, whose errors are ValueErrors."""

    def __init__(self, parse: Callable[[Any], Any]) -> None:
        self._parse = parse

    def parse(self, argument: Any) -> Any:
        return self._parse(argument)


class SettingFlags:
    """Defines `--jplace_NAME` for every setting, and `--NAME` for those in `bare`.

    Where they are defined already, as after a reload, they stay, with the values that they have.
    """

    def __init__(self, flag_values: flags.FlagValues, bare: Collection[str]) -> None:
        self._flags: list[tuple[str, flags.Flag[Any]]] = []
        if flag_values.find_module_defining_flag(f"jplace_{FRACTION}") == _MODULE:
            return
        for name in TABLE:
            self._define(flag_values, name, f"jplace_{name}")
            if name in bare and name not in flag_values:
                self._define(flag_values, name, name)
        # absl has no hook after parsing but its validators, which run once all flags are read.
        names = [flag.name for _, flag in self._flags]
        flags.register_multi_flags_validator(names, self._apply, flag_values=flag_values)

    def _define(self, flag_values: flags.FlagValues, name: str, flag_name: str) -> None:
        spec = TABLE[name]
        flag: flags.Flag[Any] = flags.Flag(
            Parser(lambda raw: spec.parse(raw, name)),
            flags.ArgumentSerializer(),
            flag_name,
            None,
            spec.help,
            boolean=spec.parse is parse_switch,
            allow_override=flag_name == name,  # A program's own flag of that name wins.
        )
        flags.DEFINE_flag(flag, flag_values, module_name=_MODULE)
        self._flags.append((name, flag))

    def _apply(self, _: object) -> bool:
        try:
            update({Rank.FLAG: self._given()})
        except JplaceError as error:
            # Raised past the validator, which would list every flag before the reason.
            raise flags.IllegalFlagValueError(str(error)) from error
        return True

    def _given(self) -> dict[str, Setting]:
        given: dict[str, Setting] = {}
        for name, flag in self._flags:
            if flag.value is not None:
                other = given.setdefault(name, Setting(flag.value, f"--{flag.name}"))
                if other.value != flag.value:
                    raise SettingsError(
                        f"{other.source}={other.value} and --{flag.name}={flag.value} disagree. "
                        "Pass only one of them."
                    )
        return given
