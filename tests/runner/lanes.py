"""Decides which tests a run takes. It reads no file and starts no program."""

import enum
import hashlib
import heapq
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# How long the live tests of a run may take. With a cold build and the fast tests, a run then takes about 35 minutes.
LIVE_SECONDS = 22 * 60
# How much of that the smoke tests and the rotation's share may take. The rest is for the suites that a change touches.
ROTATION_SECONDS = 20 * 60

RING_SIZE = 1 << 32
EVERYTHING = "."
NOTHING = "^$"

# Which live tests a changed file touches: a pattern for its path, and one for the tests' names, in which `{name}` is
# that part of the path. The first match decides, and a path that matches none touches every test.
TOUCHES = (
    (r"README\.md$", "^commands::"),
    (r"docs/", "tutorial"),
    (r"[^/]*\.md$|LICENSE|Dockerfile|\.\w+ignore$|\w+\.toml$(?<!Cargo\.toml)", NOTHING),
    (r"crates/(bench|scenarios)/|crates/.*/tests[/.]|tests/(runner|repository)/|tests/\w+\.rs$", NOTHING),
    (r"tests/live/(main\.rs|tls\.rs|store/)", EVERYTHING),
    (r"tests/live/(?P<name>\w+)", "^{name}::"),
    (r"crates/engines/(kit|all)/", EVERYTHING),
    (r"crates/engines/replication/", "^sql::"),
    (r"crates/engines/postgresql/", "^sql::(?!.*mysql)|postgresql"),
    (r"crates/engines/mysql/", "^sql::(?!.*postgresql)|mysql"),
    (r"crates/engines/redis/", "redis|valkey"),
    (r"crates/engines/camellia/", "^redis::proxy::"),
    (r"crates/engines/rabbitmq/", "rabbitmq|^topology::"),
    (r"crates/engines/(?P<name>\w+)/", "{name}"),
    (r"crates/.*legacy", "^legacy::"),
    (r"crates/controllers/workload/", "^(agent|causes|custom|drain|healing|observed|sql::(faults|damage))::"),
    (r"crates/controllers/apps/", "^(causes|custom|healing|logs|observed|parameters|upstream|\\w+::day_two)::"),
    (r"crates/(controllers/backup|repository)/", "backup"),
    (r"crates/controllers/operations/", "^(operations|parameters|rollout|\\w+::day_two)::|requests"),
    (r"crates/controllers/database/", "applications::|declared_users"),
    (r"crates/controllers/rabbitmq/", "^(topology|rabbitmq::clusters)::"),
    (r"crates/(installer/|manifests/)|charts/", "^(cli|install|upgrade|upstream)::"),
    (r"crates/(cli|client|console|model)/|contrib/", "^(cli|commands)::"),
    (r"crates/sandbox/", "^(cli|sandbox)::"),
)


@dataclass(frozen=True)
class Test:
    binary: str
    name: str
    # How many of the sandbox's slots the test takes. A fast test takes none.
    slots: int = 0
    seconds: int = 0
    # The variable that an ignored test needs.
    needs: str | None = None

    @property
    def is_smoke(self) -> bool:
        return self.binary.endswith("::conformance") or self.name.startswith("conformance::")

    @property
    def position(self) -> int:
        """The test's place on the rotation's ring. It depends on the name alone, so other tests never move it."""
        return int.from_bytes(hashlib.sha256(self.name.encode()).digest()[:4])


class Lane(enum.Enum):
    FAST = "fast tests"
    SMOKE = "smoke tests"
    ROTATION = "the rotation's share"
    TOUCHED = "touched by the change"
    NO_ROOM = "touched by the change, but left for a later run"
    LATER = "left for a later run"
    UNAVAILABLE = "not run, because a variable is not set"


RUNNING = (Lane.FAST, Lane.SMOKE, Lane.ROTATION, Lane.TOUCHED)


@dataclass(frozen=True)
class Share:
    """An arc of the ring, from `start` up to but not including `end`. With equal ends, it is the whole ring."""

    start: int
    end: int

    def __contains__(self, test: Test) -> bool:
        return distance(self.start, test.position) <= distance(self.start, self.end - 1)


def distance(start: int, position: int) -> int:
    return (position - start) % RING_SIZE


def start_order(tests: Iterable[Test], capacity: int) -> list[Test]:
    """Long tests first, so that none is left to run alone. Exclusive ones last: a failure can break the sandbox."""
    return sorted(tests, key=lambda test: (test.slots == capacity, -test.seconds, test.name))


def wall_seconds(tests: Iterable[Test], capacity: int) -> int:
    """How long live tests take together, if each starts as soon as the ones before it leave enough slots."""
    free_at = [0] * capacity
    started = 0
    for test in start_order(tests, capacity):
        started = max(started, *(heapq.heappop(free_at) for _ in range(test.slots)))
        for _ in range(test.slots):
            heapq.heappush(free_at, started + test.seconds)
    return max(free_at)


def share_from(start: int, tests: Sequence[Test], capacity: int) -> Share:
    """The longest arc from `start` that fits beside the smoke tests. It has at least one test, however long."""
    chosen = [test for test in tests if test.slots and test.is_smoke]
    rotating = [test for test in tests if test.slots and not test.is_smoke]
    for index, test in enumerate(sorted(rotating, key=lambda test: distance(start, test.position))):
        chosen.append(test)
        if index > 0 and wall_seconds(chosen, capacity) > ROTATION_SECONDS:
            return Share(start, test.position)
    return Share(start, start)


def shares_per_lap(start: int, tests: Sequence[Test], capacity: int) -> int:
    """How many shares from `start` it takes to run every test."""
    count = 0
    covered = 0
    while covered < RING_SIZE:
        share = share_from((start + covered) % RING_SIZE, tests, capacity)
        covered += distance(share.start, share.end) or RING_SIZE
        count += 1
    return count


def touched_by(path: str) -> str:
    """The pattern for the names of the live tests that a change of this file touches."""
    for files, names in TOUCHES:
        if match := re.match(files, path):
            return names.format(**match.groupdict())
    return EVERYTHING


def assign(
    tests: Sequence[Test], share: Share, changed: Iterable[str] | None, variables: set[str], capacity: int
) -> dict[Test, Lane]:
    """Gives every test a lane. `changed` is None if the change is unknown, and then it touches every test."""
    lanes: dict[Test, Lane] = {}
    for test in tests:
        if test.needs and test.needs not in variables:
            lanes[test] = Lane.UNAVAILABLE
        elif not test.slots:
            lanes[test] = Lane.FAST
        elif test.is_smoke:
            lanes[test] = Lane.SMOKE
        elif test in share:
            lanes[test] = Lane.ROTATION
        else:
            lanes[test] = Lane.LATER

    patterns = {EVERYTHING} if changed is None else set(map(touched_by, changed))
    matches = {test: sum(bool(re.search(names, test.name)) for names in patterns) for test in tests}
    touched = [test for test in tests if lanes[test] == Lane.LATER and matches[test]]
    # The tests that most parts of the change touch go first. Among equals, short ones do, so that more of them fit.
    touched.sort(key=lambda test: (-matches[test], test.slots * test.seconds, test.name))
    chosen = [test for test in tests if lanes[test] in (Lane.SMOKE, Lane.ROTATION)]
    for test in touched:
        if wall_seconds([*chosen, test], capacity) <= LIVE_SECONDS:
            chosen.append(test)
            lanes[test] = Lane.TOUCHED
        else:
            lanes[test] = Lane.NO_ROOM
    return lanes
