"""Check this machine, and each fast path on it."""

import argparse
import dataclasses
import json
import os

from isotrain.launch.secrets import redact
from isotrain.support.check import Check
from isotrain.support.tables import format_table
from isotrain.tools.doctor.examine import Diagnosis, examine


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="isotrain doctor",
        description="Check this machine, and each fast path on it, offline. Paste the output into "
        "a bug report. The exit status is 1 if a check fails.",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    flags = parser.parse_args(arguments)
    os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for a kernel on the Hub
    findings = examine()
    text = json.dumps(dataclasses.asdict(findings), indent=2) if flags.json else _text(findings)
    print(redact(text))
    return 0 if all(check.ok for check in findings.checks) else 1


def _result(check: Check) -> str:
    if check.skipped:
        return "skipped"
    return "ok" if check.ok else "FAILED"


def _text(findings: Diagnosis) -> str:
    rows = [
        [
            check.name,
            _result(check),
            "" if check.error is None else f"{check.error:.0e}",
            "" if check.speed is None else f"{check.speed:.2f}x",
            check.detail,
        ]
        for check in findings.checks
    ]
    failed = sum(not check.ok for check in findings.checks)
    lines = [
        ", ".join(f"{name} {version or 'absent'}" for name, version in findings.versions.items()),
        "",
        *format_table([["check", "result", "error", "speed", ""], *rows], left={0, 1, 4}),
        "",
        f"Error and speed are relative to the plain path on the {findings.device} device. "
        + (f"Checks that failed: {failed}." if failed else "No check failed."),
    ]
    return "\n".join(lines)
