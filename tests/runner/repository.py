"""What the runner reads from the repository and its history, and the two files that it writes there."""

import re
import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

from .lanes import Share

ROOT = Path(__file__).resolve().parents[2]
DURATIONS = ROOT / "tests/runner/durations.tsv"
ROTATION = ROOT / "tests/runner/rotation.toml"

# If the commits go on for this long after the rotation was last advanced, they are taken for the next submission's.
SUBMISSION_SECONDS = 3 * 3600


class Failure(Exception):
    """A reason to stop, worded for the user."""


@dataclass(frozen=True)
class Duration:
    seconds: int
    is_measured: bool


def read_durations() -> dict[str, Duration]:
    rows = (line.split("\t") for line in DURATIONS.read_text().splitlines() if not line.startswith("#"))
    return {name: Duration(int(seconds), source == "measured") for seconds, source, name in rows}


def write_durations(durations: dict[str, Duration]) -> None:
    lines = ["# Seconds that each live test takes beside others, on two cores. `tests/run --record` updates them."]
    for name, duration in sorted(durations.items()):
        lines.append(f"{duration.seconds}\t{'measured' if duration.is_measured else 'estimated'}\t{name}")
    DURATIONS.write_text("\n".join(lines) + "\n")


def read_share() -> Share:
    return Share(**tomllib.loads(ROTATION.read_text()))


def write_share(share: Share) -> None:
    comment = "# The part of the live tests that this submission runs. `tests/run --advance` moves it on."
    ROTATION.write_text(f"{comment}\nstart = {share.start:#010x}\nend = {share.end:#010x}\n")


@dataclass(frozen=True)
class Slots:
    """The live group of nextest's configuration."""

    capacity: int
    # A pattern for names, and the slots that such a test takes. The first match decides.
    rules: list[tuple[str, int]]

    def of(self, name: str) -> int:
        return next(slots for names, slots in self.rules if re.search(names, name))


def read_slots() -> Slots:
    config = tomllib.loads((ROOT / ".config/nextest.toml").read_text())
    rules = []
    for override in config["profile"]["default"]["overrides"]:
        if override.get("test-group") == "live":
            names = re.search(r"test\(/(.*)/\)$", override["filter"])
            if not names:
                raise Failure(f"this filter of .config/nextest.toml must end in test(/REGEX/): {override['filter']}")
            rules.append((names[1], override["threads-required"]))
    return Slots(config["test-groups"]["live"]["max-threads"], rules)


def sources() -> list[str]:
    return [path.read_text() for folder in ("crates", "src", "tests") for path in (ROOT / folder).rglob("*.rs")]


def needed_variables(source: str) -> dict[str, str]:
    """The variable that each ignored test gives as its reason, by function name. nextest does not list reasons."""
    found = re.findall(r'#\[ignore = "needs (ASHLAR_\w+)"\]\s*(?:#\[.*\]\s*)*(?:async )?fn (\w+)', source)
    return {function: variable for variable, function in found}


def has_doc_tests(source: str) -> bool:
    opening_fences = re.findall(r"^\s*//[/!] ```(.*)", source, re.MULTILINE)[::2]
    return any(not re.search(r"\b(ignore|text|sh|yaml|json|toml)\b", language) for language in opening_fences)


def git(*args: str) -> str | None:
    """What Git printed, or None if there is no Git, no history or no such revision."""
    try:
        result = subprocess.run(["git", *args], cwd=ROOT, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return result.stdout if result.returncode == 0 else None


def advances() -> list[tuple[str, int]]:
    """The last two commits that advanced the rotation, with their times, newest first."""
    log = git("log", "--max-count=2", "--format=%H %ct", "--", str(ROTATION)) or ""
    return [(commit, int(time)) for commit, time in map(str.split, log.splitlines())]


def missed_advances() -> int:
    """How many submissions seem to have left the rotation where it was."""
    history = advances()
    head = git("log", "--max-count=1", "--format=%ct")
    if not history or not head or git("status", "--porcelain", "--", str(ROTATION)):
        return 0
    return max(0, int(head) - history[0][1]) // SUBMISSION_SECONDS


def default_base() -> str | None:
    """The commit that the change builds on: the upstream branch, or else the previous submission's advance."""
    fork = git("merge-base", "HEAD", "@{upstream}")
    if fork and (fork != git("rev-parse", "HEAD") or git("status", "--porcelain")):
        return fork.strip()
    history = advances()
    return history[1][0] if len(history) == 2 else None


def changed_files(base: str) -> list[str]:
    changed = git("diff", "--name-only", "--no-renames", "-z", base, "--")
    if changed is None:
        raise Failure(f"Git cannot compare with {base}")
    new = git("ls-files", "--others", "--exclude-standard", "-z") or ""
    return [path for path in (changed + new).split("\0") if path]
