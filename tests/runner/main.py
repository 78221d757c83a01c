"""The command line of tests/run."""

import argparse
import contextlib
import math
import os
import re
import subprocess
import sys
import unittest
from collections.abc import Iterator, Sequence

from . import lanes, nextest, repository
from .lanes import Lane, Test
from .repository import Duration, Failure

# The estimate for a live test that is not in durations.tsv yet.
NEW_TEST = Duration(240, is_measured=False)
# What a test may need and still run in CI: nothing, or the folder of upstream material.
AVAILABLE_IN_CI = (None, "ASHLAR_SHARED")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tests/run",
        description="Runs the fast tests, the smoke tests, the rotation's share, and what your change touches.",
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument("patterns", nargs="*", default=[], metavar="PATTERN", help="run the tests whose names match")
    what.add_argument("--all", action="store_true", help="run every test, which takes hours")
    what.add_argument("--fast", action="store_true", help="run the tests that need no sandbox")
    what.add_argument("--untimed", action="store_true", help="run the live tests whose durations are estimates")
    what.add_argument("--advance", action="store_true", help="move the rotation on to its next share")
    what.add_argument("--record", action="store_true", help="copy the last run's times into durations.tsv")
    parser.add_argument("--base", metavar="REVISION", help="what your change builds on")
    parser.add_argument("--dry-run", action="store_true", help="only print which tests would run")
    parser.add_argument("--print", action="store_true", help="also print the output of the tests that pass")
    parser.add_argument("--release", action="store_true", help="test a release build")
    return parser.parse_args()


def describe(listed: Sequence[nextest.Listed], sources: Sequence[str], slots: repository.Slots) -> list[Test]:
    """Adds to nextest's list what the lanes need to know. Fails for a test that no run would ever take."""
    durations = repository.read_durations()
    needs = {test: variable for source in sources for test, variable in repository.needed_variables(source).items()}
    tests = []
    for entry in listed:
        variable = needs.get(entry.name.split("::")[-1]) if entry.is_ignored else None
        if entry.is_ignored and not variable:
            raise Failure(f'{entry.name} is in no lane: only `#[ignore = "needs ASHLAR_..."]` may exclude a test')
        if entry.binary.endswith(("::live", "::conformance")):
            seconds = durations.get(entry.name, NEW_TEST).seconds
            tests.append(Test(entry.binary, entry.name, slots.of(entry.name), seconds, variable))
        else:
            tests.append(Test(entry.binary, entry.name, needs=variable))
    return tests


def rotating_in_ci(tests: Sequence[Test]) -> list[Test]:
    """The tests that a share must have room for."""
    return [test for test in tests if test.needs in AVAILABLE_IN_CI]


def current_share(tests: Sequence[Test], capacity: int) -> lanes.Share:
    share = repository.read_share()
    missed = repository.missed_advances()
    if missed:
        print("note: the last commits do not include `tests/run --advance`, so their time chooses the rotation's share")
    for _ in range(missed % lanes.shares_per_lap(share.start, tests, capacity)):
        share = lanes.share_from(share.end, tests, capacity)
    return share


def choose_by_lanes(tests: Sequence[Test], base: str | None, capacity: int) -> list[Test]:
    base = base or repository.default_base()
    changed = repository.changed_files(base) if base else None
    if changed is None:
        print("The history does not show what has changed, so every suite counts as touched.")
    else:
        print(f"{len(changed)} files have changed since {base}.")
    share = current_share(rotating_in_ci(tests), capacity)
    assigned = lanes.assign(tests, share, changed, set(os.environ), capacity)
    for lane in Lane:
        members = [test for test in tests if assigned[test] == lane]
        print(f"\n{lane.value}: {len(members)}")
        if lane != Lane.FAST:
            print_tests(members)
    count = lanes.shares_per_lap(share.start, rotating_in_ci(tests), capacity)
    print(f"\nThe rotation runs every test in {count} submissions.")
    return [test for test in tests if assigned[test] in lanes.RUNNING]


def choose_by_name(tests: Sequence[Test], arguments: argparse.Namespace) -> list[Test]:
    if arguments.fast:
        named = [test for test in tests if not test.slots]
    elif arguments.untimed:
        durations = repository.read_durations()
        named = [test for test in tests if test.slots and not durations.get(test.name, NEW_TEST).is_measured]
    else:
        patterns = arguments.patterns or [lanes.EVERYTHING]
        named = [test for test in tests if any(re.search(p, test.name) or p == test.binary for p in patterns)]
    unavailable = [test for test in named if test.needs and test.needs not in os.environ]
    chosen = [test for test in named if test not in unavailable]
    print(f"chosen: {len(chosen)}")
    print_tests([test for test in chosen if test.slots])
    print(f"\n{Lane.UNAVAILABLE.value}: {len(unavailable)}")
    print_tests(unavailable)
    if not chosen:
        raise Failure("there is no such test to run")
    return chosen


def print_tests(tests: Sequence[Test]) -> None:
    for test in tests:
        seconds = f"{test.seconds} s" if test.slots else ""
        print(f"  {seconds:>6}  {test.name}" + (f" (needs {test.needs})" if test.needs else ""))


@contextlib.contextmanager
def sandbox(build: nextest.Build) -> Iterator[dict[str, str]]:
    """Starts the sandbox once for all live tests, and gives their variables. Wipes it unless the user named it."""
    home = os.environ.get("ASHLAR_HOME", str(nextest.TARGET / "tmp/live"))
    env = {name: value for name, value in os.environ.items() if name != "KUBECONFIG"} | {"ASHLAR_HOME": home}
    try:
        if "ASHLAR_TEST_REUSE" not in os.environ:
            subprocess.run([build.ashlar, "up", "--nodes", "3"], env=env, check=True)
        yield {"ASHLAR_HOME": home, "ASHLAR_TEST_REUSE": "1"}
    finally:
        if "ASHLAR_HOME" not in os.environ:
            subprocess.run([build.ashlar, "down", "--wipe"], env=env)


def record(tests: Sequence[Test]) -> None:
    """Also drops the rows of tests that are gone, and adds estimates for new tests."""
    old = repository.read_durations()
    passed = nextest.passed_seconds()
    durations = {}
    for test in tests:
        if test.slots and test.name in passed:
            # Rounding keeps small differences between runs out of the file.
            durations[test.name] = Duration(5 * math.ceil(passed[test.name] / 5), is_measured=True)
        elif test.slots:
            durations[test.name] = old.get(test.name, NEW_TEST)
    repository.write_durations(durations)
    measured = sum(duration.is_measured for duration in durations.values())
    print(f"{measured} of {len(durations)} live tests have a measured duration.")


def test_the_runner() -> bool:
    suite = unittest.defaultTestLoader.loadTestsFromName("runner.test_lanes")
    return unittest.TextTestRunner().run(suite).wasSuccessful()


def run(arguments: argparse.Namespace) -> bool:
    build = nextest.Build(arguments.release)
    slots = repository.read_slots()
    sources = repository.sources()
    tests = describe(build.list_tests(), sources, slots)
    if arguments.record:
        record(tests)
        return True
    if arguments.advance:
        repository.write_share(lanes.share_from(repository.read_share().end, rotating_in_ci(tests), slots.capacity))
        print(f"Commit {repository.ROTATION.relative_to(repository.ROOT)} with your submission.")
        return True

    if arguments.patterns or arguments.all or arguments.fast or arguments.untimed:
        chosen = choose_by_name(tests, arguments)
    else:
        chosen = choose_by_lanes(tests, arguments.base, slots.capacity)
    fast = [test for test in chosen if not test.slots]
    live = lanes.start_order((test for test in chosen if test.slots), slots.capacity)
    minutes = lanes.wall_seconds(live, slots.capacity) / 60
    print(f"Running {len(fast)} fast tests and {len(live)} live tests, which take about {minutes:.0f} minutes.\n")
    if arguments.dry_run:
        return True

    results = []
    if not arguments.patterns and not arguments.untimed:
        results.append(test_the_runner())
        if any(map(repository.has_doc_tests, sources)):
            results.append(build.run_doc_tests())
    options = ["--success-output=immediate"] if arguments.print else []
    with sandbox(build) if live else contextlib.nullcontext(dict[str, str]()) as env:
        results.append(build.run(fast, live, options, env))
    return all(results)


def main() -> int:
    # The programs that this one starts write to the same output, so its own lines must not wait in a buffer.
    sys.stdout = open(sys.stdout.fileno(), "w", buffering=1, closefd=False)
    try:
        return 0 if run(parse_arguments()) else 1
    except (Failure, OSError, re.error, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
