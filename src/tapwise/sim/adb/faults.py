"""What can go wrong with a device, and when it does."""

from collections import Counter
from dataclasses import dataclass
from random import Random

from tapwise.core import ConfigError
from tapwise.core.actions import is_number
from tapwise.core.seeds import derive_seed

LINK_FAULTS = ("slow", "drop", "cut", "offline")
DUMP_FAULTS = ("failed_dump", "stale_dump")
KINDS = LINK_FAULTS + DUMP_FAULTS
_LINES, _DUMPS = 24, 3  # an episode's fault waits for up to this many, so that it can strike actions too


@dataclass(frozen=True)
class Faults:
    """Rates from 0 to 1: of shell requests, of dumps, and of `episodes`, which get one fault out of `kinds`."""

    slow: float = 0
    drop: float = 0
    cut: float = 0
    offline: float = 0
    failed_dump: float = 0
    stale_dump: float = 0
    episodes: float = 0
    kinds: tuple[str, ...] = KINDS
    slow_seconds: float = 1
    offline_seconds: float = 1
    seed: int = 0

    def __post_init__(self) -> None:
        for name in (*KINDS, "episodes", "slow_seconds", "offline_seconds"):
            value, most = getattr(self, name), 3600 if name.endswith("seconds") else 1
            if not (is_number(value) and 0 <= value <= most):
                raise ConfigError(f"the fault setting {name} must be from 0 to {most}, not {value!r}")
        if type(self.seed) is not int:
            raise ConfigError(f"the fault setting seed must be a whole number, not {self.seed!r}")
        if not (isinstance(self.kinds, list | tuple) and self.kinds):
            raise ConfigError(f'the fault setting kinds must be a list such as ["drop"], not {self.kinds!r}')
        for kind in self.kinds:
            _check(kind)


def _check(kind: str) -> None:
    if kind not in KINDS:
        raise ConfigError(f"unknown fault {kind!r}; the faults are {', '.join(KINDS)}")


@dataclass
class _Armed:
    kind: str
    match: str
    after: int
    of_episode: bool = False


class Injector:
    """Decides one device's faults and counts those that struck."""

    def __init__(self, serial: str) -> None:
        self.injected: Counter[str] = Counter()
        self._serial = serial
        self._draws: Counter[str] = Counter()
        self._armed: list[_Armed] = []
        self._owed = 0
        self._has_dumped = False

    def arm(self, kind: str, match: str, after: int) -> None:
        _check(kind)
        self._armed.append(_Armed(kind, match, after))

    def begin_episode(self, faults: Faults) -> None:
        """If an episode ended before its fault struck, the next one meets a fault at once, so the share holds."""
        late = self._owed if faults.episodes else 0
        self._armed = [armed for armed in self._armed if not armed.of_episode]
        rng = self._rng(faults, "episodes")
        self._owed = late + (rng.random() < faults.episodes)
        if self._owed:
            kind = rng.choice(
                [kind for kind in faults.kinds if kind in LINK_FAULTS or self._has_dumped] or faults.kinds
            )
            after = 0 if late else rng.randrange(_LINES if kind in LINK_FAULTS else _DUMPS)
            self._armed.append(_Armed(kind, "", after, of_episode=True))

    def strike(self, faults: Faults, kinds: tuple[str, ...], line: str) -> str | None:
        """The fault, out of `kinds`, that this request meets."""
        self._has_dumped |= kinds == DUMP_FAULTS
        for armed in self._armed:
            if armed.kind in kinds and armed.match in line:
                armed.after -= 1
                if armed.after < 0:
                    self._armed.remove(armed)
                    self._owed -= armed.of_episode
                    self.injected.update([armed.kind, "episodes"] if armed.of_episode else [armed.kind])
                    return armed.kind
        for kind in kinds:
            if (rate := getattr(faults, kind)) and self._rng(faults, kind).random() < rate:
                self.injected[kind] += 1
                return kind
        return None

    def _rng(self, faults: Faults, stream: str) -> Random:
        self._draws[stream] += 1
        return Random(derive_seed(faults.seed, self._serial, stream, self._draws[stream]))
