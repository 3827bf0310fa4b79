"""A census's events as figures and causes."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from .journal import Event

_PARTICULARS = {
    r"\S+\.py:\d+: ": "",
    r"`[^`]*`": "`_`",
    r"(?<![\w.])-?\d[\d.e+-]*": "N",
    r"\([^()]*(`_`|N)[^()]*\)": "(...)",
    r"\. .*": "",
}


def cause_of(detail: str) -> str:
    """A message without what is particular to one kernel."""
    cause = detail.strip().partition("\n")[0]
    for pattern, blank in _PARTICULARS.items():
        cause = re.sub(pattern, blank, cause)
    return cause[:140]


def outcomes(events: Sequence[Event]) -> str:
    counts = Counter(each.outcome for each in events if each.kind == "case")
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "no cases"


def stages(events: Sequence[Event]) -> dict[str, dict[str, str]]:
    """Each kernel's stages, with the first failure in each. A kernel is right if every case that
    ran it and compared results passed."""
    verdicts = {each.case: each for each in events if each.kind == "case"}
    kernels: dict[str, dict[str, str]] = defaultdict(dict)
    for each in events:
        if each.kind != "kernel":
            continue
        found = kernels[each.kernel]
        found[each.outcome] = found.get(each.outcome) or each.detail
        verdict = verdicts.get(each.case)
        if each.outcome == "ran" and verdict and verdict.outcome in ("passed", "wrong"):
            found["right"] = found.get("right") or verdict.detail
    return kernels


def text(events: Sequence[Event]) -> str:
    kernels = stages(events)
    lines = ["", f"Cases: {outcomes(events)}", f"Kernels: {len(kernels)}"]
    for stage in dict.fromkeys(stage for found in kernels.values() for stage in found):
        details = [found[stage] for found in kernels.values() if stage in found]
        lines.append(f"  {details.count(''):4} of {len(details):<4} {stage}")

    failures: dict[str, dict[str, str]] = defaultdict(dict)
    for each in events:
        if each.kind == "case" and each.outcome in ("wrong", "failed", "timed out"):
            failures[f"Cases, {each.outcome}"][each.case] = each.detail
    for kernel, found in kernels.items():
        for stage, detail in found.items():
            if detail and stage.startswith("compiled"):
                failures[f"Kernels not {stage}"][kernel] = detail
    for title, details_of in failures.items():
        causes = defaultdict(list)
        for subject, detail in details_of.items():
            causes[cause_of(detail)].append(subject)
        lines += ["", f"{title}:"]
        for cause, subjects in sorted(causes.items(), key=lambda each: -len(each[1])):
            lines += [f"  {len(subjects):4} {cause}", f"       such as {subjects[0]}"]
    return "\n".join(lines)


def save(events: Sequence[Event], file: Path) -> None:
    cases = {
        each.case: {"outcome": each.outcome, "detail": each.detail}
        for each in events
        if each.kind == "case"
    }
    file.write_text(json.dumps({"cases": cases, "kernels": stages(events)}, indent=1))
