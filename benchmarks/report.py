"""Results as a Markdown table and as a chart."""

from statistics import median

from benchmarks.races import FLOORS, NODE_TARGET, NOT_DURABLE, NOT_PYTHON, RACES

RANKED = ("jobs/s", "steps/s", "median ms", "p99 ms")
NOTES = {NOT_DURABLE: " (Redis, not durable)", NOT_PYTHON: " (Node.js)"}
FAILED = "failed runs"


def merit(figures):
    """Higher is better."""
    if not figures:
        return 0
    return figures.get("jobs/s") or figures.get("steps/s") or 1 / figures["median ms"]


def number(value):
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def spread(runs):
    extremes = f" ({number(min(runs))} to {number(max(runs))})" if len(runs) > 1 else ""
    return number(median(runs)) + extremes


def table(results):
    lines = ["| Benchmark | Unit | Who | Median (range) | Runs | Setting |", "|---" * 6 + "|"]
    for title, units in results.items():
        for unit, entrants in units.items():
            for label, entry in entrants.items():
                setting = ", ".join(f"{k}={v}" for k, v in (entry["setting"] or {}).items())
                who, runs = label + NOTES.get(label, ""), entry["runs"]
                lines.append(
                    f"| {title} | {unit} | {who} | {spread(runs)} | {len(runs)} | {setting} |"
                )
    return "\n".join(lines)


def _verdict(value, target, sign="x"):
    return f"{target}{sign}: {'met' if value >= target else '**missed**'}" if target else ""


def _comparisons(entrants, unit, ours, target):
    """Whom we are held against, our lead, and the target, for each comparison that is of note."""
    figures = {label: median(entry["runs"]) for label, entry in entrants.items()}
    leads = {
        label: figures[ours] / figure if unit.endswith("/s") else figure / figures[ours]
        for label, figure in figures.items()
        if not label.startswith(ours)
    }
    python = sorted((p for p in leads if not p.startswith((NOT_PYTHON, "released"))), key=leads.get)
    for label in python:
        rank = "the best Python peer" if label == python[0] else "the best durable one"
        yield f"{label}{NOTES.get(label, '')}, {rank}", leads[label], target
        if label != NOT_DURABLE:
            break
    for label, its_target in ((NOT_PYTHON, NODE_TARGET), ("released", None)):
        if label in leads:
            yield label + NOTES.get(label, ""), leads[label], its_target


def targets(results, ours):
    """Our leads beside their targets. The tail of a latency has no target."""
    lines = ["| Race | Unit | Ours | Against | Lead | Target |", "|---" * 6 + "|"]
    for title, units in results.items():
        for unit, entrants in units.items():
            if unit == FAILED:
                lines.append(f"| {title} | | | **failed runs: {', '.join(entrants)}** | | |")
            if ours not in entrants:
                continue
            runs = entrants[ours]["runs"]
            start = f"| {title} | {unit} | {spread(runs)} |"
            if floor := FLOORS.get((title, unit)):
                lines.append(f"{start} | | {_verdict(median(runs), floor, '%')} |")
            elif title in RACES and unit in RANKED:
                target = None if unit == "p99 ms" else RACES[title].target
                for whom, lead, goal in _comparisons(entrants, unit, ours, target):
                    lines.append(f"{start} {whom} | {lead:.2f}x | {_verdict(lead, goal)} |")
    return "\n".join(lines)


def chart(results, ours):
    """One panel of bars for each throughput race, two panels across."""
    panels = [
        (
            title,
            {label: median(e["runs"]) for label, e in units["jobs/s"].items() if "," not in label},
        )
        for title, units in results.items()
        if title.startswith(("drain", "bulk", "single enqueue, async")) and "jobs/s" in units
    ]
    shapes, pitch = [], 38 + 22 * max((len(rates) for _, rates in panels), default=0)
    for index, (title, rates) in enumerate(panels):
        left, top = 16 + index % 2 * 420, 28 + index // 2 * pitch
        shapes.append(f'<text x="{left}" y="{top}" font-weight="600">{title}, jobs/s</text>')
        for row, (label, rate) in enumerate(sorted(rates.items(), key=lambda pair: -pair[1])):
            y, width = top + 12 + row * 22, 170 * rate / max(rates.values())
            name, colour = ("conveyor-pg", "#1f6feb") if label == ours else (label, "#9aa4af")
            note = NOTES.get(label, "")
            shapes += [
                f'<text x="{left + 92}" y="{y + 13}" text-anchor="end">{name}</text>',
                f'<rect x="{left + 100}" y="{y}" width="{width:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{left + 106 + width:.1f}" y="{y + 13}">{number(rate)}{note}</text>',
            ]
    height = (len(panels) + 1) // 2 * pitch + 10
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 850 {height}" font-family="sans-serif" '
        'font-size="13" fill="#1f2328">',
        f'<rect width="850" height="{height}" fill="#fff"/>',
        *shapes,
        "</svg>\n",
    ])  # fmt: skip
