"""Makes many small changes to the Rust source, one at a time, and finds a test that notices each.

Building once for each change would take hours. So a copy of the source is built once, with each change behind a switch:

    (if !crate::is_switched(7) { the original } else { the change })

Each test is first run with no switch thrown, which shows what it costs and which switches it reaches. A change then
meets only the tests that reach it, the cheapest first.
"""

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CRATE_ROOTS = ("src/lib.rs", "planner/src/lib.rs")
# A test may wait for ever, spin, or allocate without end. Past these limits it counts as hung.
PATIENCE_SECONDS = 60
TIMES_USUAL = 5
MEMORY_BYTES = 4 << 30
# These limit the process's descriptors and file size, which recording the switches needs.
UNUSABLE_TESTS = ("heap process::",)

# Some tests count allocations, so only the first call makes any.
SWITCH = b"""
static THROWN: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(usize::MAX);

#[inline(always)]
fn is_switched(number: usize) -> bool {
    let thrown = THROWN.load(std::sync::atomic::Ordering::Relaxed);
    if thrown == usize::MAX { note_or_read_switch(number) } else { thrown == number }
}

#[inline(never)]
fn note_or_read_switch(number: usize) -> bool {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    static REACHED: [AtomicBool; 1 << 16] = [const { AtomicBool::new(false) }; 1 << 16];
    static RECORD: std::sync::LazyLock<Option<std::fs::File>> = std::sync::LazyLock::new(|| {
        std::fs::File::options().append(true).open(std::env::var_os("VMHEAP_REACHED")?).ok()
    });
    if REACHED[number].load(Relaxed) {
        return false;
    }
    let Some(mut record) = RECORD.as_ref() else {
        let thrown = std::env::var("VMHEAP_SWITCH").map_or(usize::MAX - 1, |it| it.parse().unwrap());
        THROWN.store(thrown, Relaxed);
        return thrown == number;
    };
    REACHED[number].store(true, Relaxed);
    std::io::Write::write_all(&mut record, &(number as u16).to_ne_bytes()).unwrap();
    false
}
"""


@dataclass(frozen=True)
class Change:
    """Evaluates `instead` in place of the expression at bytes `start` to `end` of a file."""

    name: str
    file: str
    start: int
    end: int
    instead: str


@dataclass(frozen=True)
class Test:
    """A test, as it behaves with no switch thrown."""

    suite: str
    name: str
    command: list[str]
    folder: str
    cpu_seconds: float
    wall_seconds: float
    panics: bool
    reached: frozenset[int]

    def __str__(self) -> str:
        return f"{self.suite} {self.name}"


@dataclass(frozen=True)
class Verdict:
    """`outcome` is "fails", "hangs", "survives" or "unreached", and `test` is the one that failed or hung."""

    change: Change
    outcome: str
    test: Test | None = None


class Workbench:
    """A copy of the source in `target/<name>`, with its build. Both are kept for the next run."""

    def __init__(self, name: str, changes: Sequence[Change], suites: Sequence[str]) -> None:
        self._folder = ROOT / "target" / name
        self._numbers = {change: number for number, change in enumerate(changes)}
        self._suites = suites
        # Read once, so that the checkout can be edited during a long run.
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
        self._sources = {name: (ROOT / name).read_bytes() for name in names if (ROOT / name).is_file()}
        self._catches: Counter[tuple[str, str]] = Counter()
        self._tests: list[Test] = []

    def build(self) -> dict[Change, str]:
        """Builds and surveys the tests. Returns the changes that do not compile, each with the compiler's message."""
        digests = {file: hashlib.sha256(source).hexdigest() for file, source in self._sources.items()}
        keys = {it: f"{digests[it.file]} {it.start} {it.end} {it.instead}" for it in self._numbers}
        known = self._load("rejected.json", {})
        rejected = {change: known[key] for change, key in keys.items() if key in known}
        while True:
            places = self._write_copy([change for change in self._numbers if change not in rejected])
            messages = self._cargo()
            errors = [it["message"] for it in messages if it.get("message", {}).get("level") == "error"]
            blamed = {change: error["rendered"] for error in errors if (change := _blame(error, places))}
            if not blamed:
                break
            rejected |= blamed
            self._save("rejected.json", {keys[change]: message for change, message in rejected.items()})
        if not messages or not messages[-1].get("success"):
            sys.exit("".join(error["rendered"] for error in errors) or "the build failed")
        built = [it for it in messages if it.get("executable") and it["profile"]["test"]]
        self._tests = [test for it in built if it["target"]["name"] in self._suites for test in self._survey(it)]
        return rejected

    def judge_all(self, changes: Sequence[Change], slowest: float) -> Iterator[Verdict]:
        """Tests that usually take more than `slowest` CPU-seconds are left out."""
        workers = ThreadPoolExecutor(os.cpu_count())
        try:
            yield from workers.map(lambda change: self._judge(change, slowest), changes)
        finally:
            workers.shutdown(cancel_futures=True)

    def _judge(self, change: Change, slowest: float) -> Verdict:
        number = self._numbers[change]
        tests = [test for test in self._tests if number in test.reached]
        # A test that has caught other changes of this file is likely to catch this one too.
        tests.sort(key=lambda test: test.cpu_seconds / (1 + self._catches[change.file, str(test)]) ** 2)
        for test in tests:
            if test.cpu_seconds <= slowest and (outcome := _run_switched(test, number)):
                self._catches[change.file, str(test)] += 1
                return Verdict(change, outcome, test)
        return Verdict(change, "survives" if tests else "unreached")

    def _write_copy(self, changes: list[Change]) -> dict[str, list["_Place"]]:
        by_file = defaultdict(list)
        for change in changes:
            by_file[change.file].append(change)
        places = {}
        for name, source in self._sources.items():
            contents, places[name] = _with_switches(source, by_file[name], self._numbers)
            if name in CRATE_ROOTS:
                contents += SWITCH
            # Cargo rebuilds whatever has been written.
            copy = self._folder / name
            if not copy.exists() or copy.read_bytes() != contents:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(contents)
        return places

    def _cargo(self) -> list[Any]:
        # A suite that is named like a crate is that crate's unit tests.
        targets = {"--lib" if suite.startswith("vmheap") else f"--test={suite}" for suite in self._suites}
        command = ["cargo", "test", "--quiet", "--workspace", *targets, "--no-run", "--message-format=json"]
        variables = os.environ | {"CARGO_TARGET_DIR": "target", "CARGO_PROFILE_DEV_DEBUG": "0"}
        built = subprocess.run(command, cwd=self._folder, env=variables, stdout=subprocess.PIPE, check=False)
        return [json.loads(line) for line in built.stdout.splitlines()]

    def _survey(self, artifact: Any) -> list[Test]:
        binary, suite = artifact["executable"], artifact["target"]["name"]
        folder, built_at = os.path.dirname(artifact["manifest_path"]), os.path.getmtime(binary)
        saved = self._load(f"survey-{suite}.json", {})
        if saved.get("built_at") != built_at:
            listing = subprocess.check_output([binary, "--list", "--format=terse"], text=True).splitlines()
            names = [line.removesuffix(": test") for line in listing]
            names = [name for name in names if not f"{suite} {name}".startswith(UNUSABLE_TESTS)]
            with ThreadPoolExecutor(os.cpu_count()) as workers:
                found = list(workers.map(lambda name: _run_unswitched(binary, name, folder), names))
            saved = {"built_at": built_at, "tests": dict(zip(names, found, strict=True))}
            self._save(f"survey-{suite}.json", saved)
        return [
            Test(suite, name, _command(binary, name), folder, cpu, wall, panics, frozenset(reached))
            for name, (cpu, wall, panics, reached) in saved["tests"].items()
        ]

    def _load(self, name: str, default: Any) -> Any:
        path = self._folder / name
        return json.loads(path.read_text()) if path.exists() else default

    def _save(self, name: str, value: Any) -> None:
        (self._folder / name).write_text(json.dumps(value))


@dataclass(frozen=True)
class _Place:
    """The bytes of a switched file that a switch takes up, and those among them that are the change."""

    change: Change
    whole: range
    instead: range


def _with_switches(source: bytes, changes: list[Change], numbers: dict[Change, int]) -> tuple[bytes, list[_Place]]:
    """Changes may nest, so each is two insertions: one where it opens, and one where it closes."""
    opening, closing = 1, 0
    insertions = [(it.start, opening, -it.end, numbers[it], it) for it in changes]
    insertions += [(it.end, closing, -it.start, -numbers[it], it) for it in changes]
    text, copied, opened_at, places = bytearray(), 0, {}, []
    for at, kind, _, _, change in sorted(insertions):
        text += source[copied:at]
        copied = at
        if kind == opening:
            opened_at[change] = len(text)
            text += b"(if !crate::is_switched(%d) { " % numbers[change]
        else:
            middle = len(text) + len(b" } ")
            text += b" } else { %s })" % change.instead.encode()
            places.append(_Place(change, range(opened_at[change], len(text)), range(middle, len(text))))
    return bytes(text + source[copied:]), places


def _blame(error: Any, places: dict[str, list[_Place]]) -> Change | None:
    """The change that an error points into, or else the innermost switch around it."""
    spans = sorted(error["spans"], key=lambda span: not span["is_primary"])
    around = [(span, place) for span in spans for place in places.get(span["file_name"], [])]
    inside = [place for span, place in around if span["byte_start"] in place.instead]
    inside += [place for span, place in around if span["byte_start"] in place.whole]
    return inside[0].change if inside else None


def _command(binary: str, name: str) -> list[str]:
    return [binary, "--exact", name, "--nocapture"]


def _start(command: list[str], folder: str, **variables: str) -> subprocess.Popen[bytes]:
    environment = os.environ | {"RUST_BACKTRACE": "0"} | variables
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With its children, which would keep its output open."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _run_unswitched(binary: str, name: str, folder: str) -> tuple[float, float, bool, list[int]]:
    started = time.monotonic()
    with (
        tempfile.NamedTemporaryFile() as record,
        _start(_command(binary, name), folder, VMHEAP_REACHED=record.name) as process,
    ):
        output = b"".join(process.stdout or [])
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            sys.exit(f"{name} fails with nothing changed:\n{output.decode(errors='replace')}")
        cpu, wall = usage.ru_utime + usage.ru_stime, time.monotonic() - started
        return cpu, wall, b"panicked at" in output, array("H", record.read()).tolist()


def _run_switched(test: Test, number: int) -> str | None:
    """Returns "fails" or "hangs", or None if the test passes."""
    limits = ["prlimit", f"--cpu={int(2 + TIMES_USUAL * test.cpu_seconds)}", f"--data={MEMORY_BYTES}", "--core=0"]
    with _start([*limits, *test.command], test.folder, VMHEAP_SWITCH=str(number)) as process:
        timer = threading.Timer(PATIENCE_SECONDS + TIMES_USUAL * test.wall_seconds, _kill, [process])
        timer.start()
        try:
            # Unwinding may wait long for a stalled stream, so the panic itself is the verdict.
            if any(b"panicked at" in line and not test.panics for line in process.stdout or []):
                return "fails"
            return {0: None, -9: "hangs"}.get(process.wait(), "fails")
        finally:
            timer.cancel()
            _kill(process)
