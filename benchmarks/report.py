"""The results as a Markdown table and as a chart."""

from html import escape
from statistics import median

from .contenders import ALL, OURS
from .patterns import FIRST_LOCK, NOW_AND_THEN
from .workloads import GRANTS, LONGEST_WAIT, UNCONTENDED

PANELS = {
    NOW_AND_THEN: "lower",
    FIRST_LOCK: "lower",
    UNCONTENDED: "lower",
    LONGEST_WAIT: "lower",
    GRANTS: "higher",
}


def number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def table(results):
    yield "| Measure | Lock | Median | Range | Ours ÷ this |"
    yield "|---|---|--:|--:|--:|"
    for measure, contenders in results.items():
        ours = contenders[OURS]
        for name, values in contenders.items():
            middle = median(values)
            spread = f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else ""
            # Round by round, since a machine's speed drifts.
            ratios = [one / other for one, other in zip(ours, values, strict=True) if other]
            ratio = f"{median(ratios):.2f}" if name != OURS and ratios else ""
            yield f"| {measure * (name == OURS)} | {name} | {number(middle)} | {spread} | {ratio} |"


def chart(results):
    parts, y = [], 8
    for measure, better in PANELS.items():
        y += 24
        parts.append(
            f'<text x="12" y="{y}" font-weight="bold">{measure} ({better} is better)</text>'
        )
        medians = {name: median(results[measure][name]) for name in ALL if name in results[measure]}
        for name, value in medians.items():
            y += 22
            width = max(1, 380 * value / max(medians.values()))
            colour = "#0c7a4b" if name == OURS else "#aab2bb"
            parts += [
                f'<text x="200" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="210" y="{y - 13}" width="{width:.0f}" height="16" fill="{colour}"/>',
                f'<text x="{216 + width:.0f}" y="{y}">{number(value)}</text>',
            ]
        y += 10
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{y + 8}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">'
    )
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"]
    )
