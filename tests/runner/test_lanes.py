"""Tests of the runner itself, on the repository's own list of live tests."""

import re
import unittest

from . import lanes, repository
from .lanes import Lane, Share, Test
from .main import AVAILABLE_IN_CI, describe
from .nextest import Listed

SLOTS = repository.read_slots()
SMOKE = [Test("ashlar::live", f"conformance::engine_{number}", 2, 240) for number in range(5)]
NEEDS = repository.needed_variables("".join(repository.sources()))
ROTATING = [
    Test("ashlar::live", name, SLOTS.of(name), duration.seconds)
    for name, duration in repository.read_durations().items()
    if not name.startswith("conformance::") and NEEDS.get(name.split("::")[-1]) in AVAILABLE_IN_CI
]
TESTS = [Test("ashlar-api", "a_unit_test"), *SMOKE, *ROTATING]


def shares(start: int) -> list[Share]:
    found = [lanes.share_from(start, TESTS, SLOTS.capacity)]
    while len(found) < lanes.shares_per_lap(start, TESTS, SLOTS.capacity):
        found.append(lanes.share_from(found[-1].end, TESTS, SLOTS.capacity))
    return found


def assign(changed: list[str] | None, share: Share) -> dict[Test, Lane]:
    return lanes.assign(TESTS, share, changed, set(), SLOTS.capacity)


def is_touched(path: str, name: str) -> bool:
    return bool(re.search(lanes.touched_by(path), name))


class Rotation(unittest.TestCase):
    def test_one_lap_runs_every_test_wherever_it_starts(self) -> None:
        for start in (0, ROTATING[0].position, lanes.RING_SIZE - 1):
            ran = {test for share in shares(start) for test, lane in assign([], share).items() if lane in lanes.RUNNING}
            self.assertEqual(set(TESTS) - ran, set())

    def test_a_test_that_is_added_between_two_submissions_is_in_some_share(self) -> None:
        lap = shares(0)
        for number in range(200):
            self.assertTrue(any(Test("ashlar::live", f"new::test_{number}", 2) in share for share in lap))

    def test_every_run_fits_even_if_everything_has_changed(self) -> None:
        for share in shares(0):
            live = [test for test, lane in assign(None, share).items() if lane in lanes.RUNNING and test.slots]
            self.assertLessEqual(lanes.wall_seconds(live, SLOTS.capacity), lanes.LIVE_SECONDS, share)
            self.assertLessEqual(set(SMOKE), set(live))

    def test_a_test_that_is_longer_than_the_budget_does_not_stop_the_rotation(self) -> None:
        tests = [Test("ashlar::live", name, SLOTS.capacity, 9999) for name in ("a", "b")]
        self.assertEqual(lanes.shares_per_lap(tests[0].position, tests, SLOTS.capacity), 2)

    def test_exclusive_tests_wait_for_all_others(self) -> None:
        tests = [Test("", "a", 2, 100), Test("", "b", 2, 60), Test("", "c", 2, 60), Test("", "alone", 4, 10)]
        self.assertEqual(lanes.wall_seconds(tests, capacity=4), 130)


class Changes(unittest.TestCase):
    def test_an_engine_touches_its_own_suite(self) -> None:
        mysql = "crates/engines/mysql/src/lib.rs"
        self.assertTrue(is_touched(mysql, "sql::faults::exclusive::a_fault_of_both_engines"))
        self.assertFalse(is_touched(mysql, "sql::damage::postgresql_repairs") or is_touched(mysql, "redis::state::a"))

    def test_a_new_engine_or_suite_needs_no_rule(self) -> None:
        for path in ("crates/engines/kafka/src/lib.rs", "tests/live/kafka/topics.rs", "tests/live/kafka.rs"):
            self.assertTrue(is_touched(path, "kafka::topics::a") and not is_touched(path, "redis::a"), path)

    def test_an_unknown_file_touches_everything_and_a_page_touches_no_engine(self) -> None:
        for path in ("Cargo.toml", "Cargo.lock", "crates/runtime/src/lib.rs", "crates/controllers/new/src/lib.rs"):
            self.assertEqual(lanes.touched_by(path), lanes.EVERYTHING)
        for path in ("CHANGELOG.md", "docs/redis.md", "rustfmt.toml"):
            self.assertFalse(is_touched(path, "redis::state::a"), path)

    def test_a_small_suite_runs_whole(self) -> None:
        assigned = assign(["tests/live/healing.rs"], Share(0, 1))
        self.assertTrue(all(assigned[test] in lanes.RUNNING for test in TESTS if test.name.startswith("healing::")))


class IgnoredTests(unittest.TestCase):
    SOURCE = '#[ignore = "needs ASHLAR_RELEASE"]\nfn upgrades() {}\n#[ignore = "slow"]\nfn waits() {}'

    def test_a_test_runs_only_if_its_variable_is_set(self) -> None:
        tests = describe([Listed("ashlar::offline", "a::upgrades", is_ignored=True)], [self.SOURCE], SLOTS)
        for variables, lane in ((set[str](), Lane.UNAVAILABLE), ({"ASHLAR_RELEASE"}, Lane.FAST)):
            self.assertEqual(lanes.assign(tests, Share(0, 1), [], variables, SLOTS.capacity), {tests[0]: lane})

    def test_any_other_reason_fails_the_run(self) -> None:
        with self.assertRaisesRegex(repository.Failure, "waits is in no lane"):
            describe([Listed("ashlar::live", "a::waits", is_ignored=True)], [self.SOURCE], SLOTS)

    def test_only_rust_in_a_doc_comment_is_a_doc_test(self) -> None:
        self.assertTrue(repository.has_doc_tests("/// ```\n/// a();\n/// ```"))
        self.assertFalse(repository.has_doc_tests("//! ```text\n//! a\n//! ```"))
