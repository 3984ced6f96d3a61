"""Results as a Markdown table and as a chart."""

from statistics import median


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


def table(results, ours):
    lines = [
        "| Benchmark | Unit | Who | Median (range) | Against the best peer |",
        "|---" * 5 + "|",
    ]
    for title, units in results.items():
        for unit, entrants in units.items():
            peers = [
                median(e["runs"]) for label, e in entrants.items() if not label.startswith(ours)
            ]
            for label, entry in entrants.items():
                mine, lead = median(entry["runs"]), ""
                if peers and label == ours:
                    lead = f"{mine / max(peers) if unit.endswith('/s') else min(peers) / mine:.2f}x"
                lines.append(f"| {title} | {unit} | {label} | {spread(entry['runs'])} | {lead} |")
    return "\n".join(lines)


def chart(results, ours):
    """One panel of bars for each throughput race, two panels across."""
    panels = [
        (
            title,
            {label: median(e["runs"]) for label, e in units["jobs/s"].items() if "," not in label},
        )
        for title, units in results.items()
        if title.startswith(("drain", "bulk", "single enqueue, async"))
    ]
    shapes = []
    for index, (title, rates) in enumerate(panels):
        left, top = 16 + index % 2 * 420, 28 + index // 2 * 170
        shapes.append(f'<text x="{left}" y="{top}" font-weight="600">{title}, jobs/s</text>')
        for row, (label, rate) in enumerate(sorted(rates.items(), key=lambda pair: -pair[1])):
            y, width = top + 12 + row * 22, 230 * rate / max(rates.values())
            name, colour = ("conveyor-pg", "#1f6feb") if label == ours else (label, "#9aa4af")
            shapes += [
                f'<text x="{left + 92}" y="{y + 13}" text-anchor="end">{name}</text>',
                f'<rect x="{left + 100}" y="{y}" width="{width:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{left + 106 + width:.1f}" y="{y + 13}">{number(rate)}</text>',
            ]
    height = (len(panels) + 1) // 2 * 170 + 10
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 850 {height}" font-family="sans-serif" '
        'font-size="13" fill="#1f2328">',
        f'<rect width="850" height="{height}" fill="#fff"/>',
        *shapes,
        "</svg>\n",
    ])  # fmt: skip
