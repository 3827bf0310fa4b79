"""A run's figures: printed as they come, and saved after each case."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

from contest import DIFFERS, Row


class Results:
    """`suites` has each suite's rows, and `failures` each of its failed cases with the reason."""

    def __init__(self, heading: str, path: Path | None, resume: bool) -> None:
        self.heading, self.path = heading, path
        self.suites: dict[str, list[Row]] = defaultdict(list)
        self.failures: dict[str, dict[str, str]] = defaultdict(dict)
        if resume and path and path.exists():
            saved = json.loads(path.read_text())
            if saved["setting"] != heading:
                raise SystemExit(f"{path} is of another setting: {saved['setting']}")
            self.suites |= saved["suites"]
            self.failures |= saved.get("failures", {})

    def has(self, suite: str, label: str) -> bool:
        rows = self.suites.get(suite, [])
        return label in self.failures.get(suite, {}) or any(row["label"] == label for row in rows)

    def begin(self, suite: str, label: str) -> None:
        """A case that ends the process stays a failure, so a resumed run gets past it."""
        self.failures[suite][label] = "the run ended during this case"
        self.save()

    def fail(self, suite: str, label: str, reason: str) -> None:
        self.failures[suite][label] = reason
        self.save()
        print(f"  {label:52} FAILED: {reason}", flush=True)

    def add(self, suite: str, label: str, rows: list[Row]) -> None:
        del self.failures[suite][label]
        self.suites[suite] += rows
        self.save()
        for row in rows:
            print(line_of(row), flush=True)

    def save(self) -> None:
        if self.path:
            failures = {suite: cases for suite, cases in self.failures.items() if cases}
            saved = {"setting": self.heading, "suites": self.suites, "failures": failures}
            unfinished = self.path.with_name(f"{self.path.name}.part")
            unfinished.write_text(json.dumps(saved, indent=1))
            unfinished.replace(self.path)

    def summary(self, suite: str, labels: list[str]) -> list[str]:
        by_contender = defaultdict(list)
        for row in self.suites.get(suite, []):
            if row["label"] in labels:  # A resumed file may hold another draw too.
                by_contender[row["contender"]].append(row)
        lines = []
        for contender, rows in by_contender.items():
            mean = statistics.geometric_mean(row["ratio"] for row in rows)
            worst = min(rows, key=lambda row: row["ratio"])
            lines.append(
                f"{suite}, {contender}: geometric mean {mean:.3f} of {len(rows)}; "
                f"worst {worst['ratio']:.3f}, against {worst['best']} at {worst['label']}"
            )
            lines += [
                f"  over {rival}: geometric mean {statistics.geometric_mean(ratios.values()):.3f} "
                f"of {len(ratios)}; worst {min(ratios.values()):.3f}, "
                f"at {min(ratios, key=ratios.__getitem__)}"
                for rival, ratios in ratios_by_rival(rows).items()
            ]
            lines += [
                f"  peak memory at most {share:.2f} of {rival}'s, at {label}"
                for rival, (share, label) in largest_shares_of_memory(rows).items()
            ]
        return lines

    def failed(self, suite: str, labels: list[str]) -> list[str]:
        reasons = self.failures.get(suite, {})
        return [f"{suite}: FAILED {each}: {reasons[each]}" for each in labels if each in reasons]


def line_of(row: Row) -> str:
    rates = "  ".join(f"{name} {rate:.4g}" for name, rate in row["rates"].items())
    parts = [f"  {row['label']:52} {row['ratio']:6.3f}x {row['best']:10} {rates} {row['unit']}"]
    if "ratios" in row:
        ratios = "  ".join(f"{name} {ratio:.3f}x" for name, ratio in row["ratios"].items())
        parts.append(f"over: {ratios}")
    if row["peaks"]:
        peaks = "  ".join(f"{name} {peak / 2**20:.4g}" for name, peak in row["peaks"].items())
        parts.append(f"peak: {peaks} MiB")
    if row["absent"]:
        reasons = row["absent"].items()
        names = (name + f" ({DIFFERS})" * why.startswith(DIFFERS) for name, why in reasons)
        parts.append(f"absent: {', '.join(names)}")
    return "; ".join(parts)


def ratios_by_rival(rows: list[Row]) -> dict[str, dict[str, float]]:
    """For each rival whose ratio stands apart, that ratio in each case that it entered."""
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    for row in rows:
        for name, ratio in row.get("ratios", {}).items():
            ratios[name][row["label"]] = ratio
    return ratios


def largest_shares_of_memory(rows: list[Row]) -> dict[str, tuple[float, str]]:
    """For each rival, the most that our peak is of its peak, and the case."""
    shares = defaultdict(list)
    for row in rows:
        for name, peak in row["peaks"].items():
            if name != row["contender"]:
                shares[name].append((row["peaks"][row["contender"]] / peak, row["label"]))
    return {name: max(each) for name, each in shares.items()}
