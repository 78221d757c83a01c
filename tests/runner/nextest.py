"""Builds, lists and runs tests with cargo-nextest, which it installs if need be."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from .lanes import Test
from .repository import ROOT, Failure

VERSION = "0.9.132"
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
# nextest writes its reports here, wherever Cargo builds.
STORE = ROOT / "target/nextest"
CARGO_METADATA = STORE / "cargo.json"
BINARIES_METADATA = STORE / "binaries.json"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def is_recent(program: str) -> bool:
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", output_of(program, "nextest", "--version"))
    return version is not None and list(map(int, version.groups())) >= list(map(int, VERSION.split(".")))


def find_or_install() -> str:
    prefix = TARGET / f"cargo-nextest-{VERSION}"
    installed = prefix / "bin/cargo-nextest"
    for program in (shutil.which("cargo-nextest"), shutil.which(installed)):
        if program and is_recent(str(program)):
            return str(program)
    print(f"Installing cargo-nextest {VERSION} in {prefix}", file=sys.stderr)
    download = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", f"cargo-nextest={VERSION}"]
    if not shutil.which("micromamba") or subprocess.run(download).returncode != 0:
        output_of("cargo", "install", "--locked", "--root", prefix, f"cargo-nextest@{VERSION}")
    return str(installed)


def exactly(test: Test) -> str:
    return f"(binary_id(={test.binary}) & test(={test.name}))"


@dataclass(frozen=True)
class Listed:
    binary: str
    name: str
    is_ignored: bool


class Build:
    """The workspace's tests and programs, built once. Nothing here takes Cargo's lock afterwards."""

    def __init__(self, is_release: bool) -> None:
        self.program = find_or_install()
        self.ashlar = TARGET / ("release" if is_release else "debug") / "ashlar"
        self.cargo_options = ["--workspace", "--locked", *(["--release"] if is_release else [])]
        STORE.mkdir(parents=True, exist_ok=True)
        CARGO_METADATA.write_text(output_of("cargo", "metadata", "--format-version=1", "--locked"))
        binaries = ["list", "--list-type=binaries-only", "--message-format=json", *self.cargo_options]
        BINARIES_METADATA.write_text(output_of(self.program, "nextest", *binaries))

    def command(self, verb: str) -> list[str]:
        metadata = [f"--cargo-metadata={CARGO_METADATA}", f"--binaries-metadata={BINARIES_METADATA}"]
        return [self.program, "nextest", verb, *metadata, "--run-ignored=all"]

    def list_tests(self) -> list[Listed]:
        suites = json.loads(output_of(*self.command("list"), "--message-format=json"))["rust-suites"]
        return [
            Listed(binary, name, case["ignored"])
            for binary, suite in suites.items()
            for name, case in suite["testcases"].items()
        ]

    def run_doc_tests(self) -> bool:
        """nextest cannot run these."""
        return subprocess.run(["cargo", "test", "--doc", *self.cargo_options], cwd=ROOT).returncode == 0

    def run(self, fast: Sequence[Test], live: Sequence[Test], options: Sequence[str], env: dict[str, str]) -> bool:
        """Starts the live tests in the order given."""
        order = STORE / "order.toml"
        overrides = (
            f"[[profile.default.overrides]]\nfilter = '{exactly(test)}'\npriority = {max(99 - index, -100)}\n"
            for index, test in enumerate(live)
        )
        order.write_text("\n".join(overrides))
        command = [*self.command("run"), f"--tool-config-file=runner:{order}", f"--profile={profile()}", *options]
        filters = [f"--filterset={exactly(test)}" for test in (*fast, *live)]
        return subprocess.run(command + filters, cwd=ROOT, env=os.environ | env).returncode == 0


def profile() -> str:
    return "full" if "ASHLAR_TEST_FULL" in os.environ else "default"


def passed_seconds() -> dict[str, float]:
    """How long each test took that passed in the last run, by its name. Runs at full size do not count."""
    report = STORE / "default/junit.xml"
    if not report.exists():
        raise Failure(f"there is no {report}: run some tests first")
    cases = ElementTree.parse(report).iter("testcase")
    passed = (case for case in cases if case.find("failure") is None and case.find("error") is None)
    return {case.attrib["name"]: float(case.attrib["time"]) for case in passed}
