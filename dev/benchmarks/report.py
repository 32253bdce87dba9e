"""The figures as Markdown tables, and one chart."""

from pathlib import Path

from dev.benchmarks.contenders import DURABLE_RIVALS, OURS, TUNED
from dev.benchmarks.trials import Figures

_CLEAR = {"color": "white", "pad": 0}


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def _best(shapes: Figures, key: str) -> dict[str, tuple[str, float]]:
    """For each shape, the durable rival with the lowest median, and our median divided by that."""
    best = {}
    for shape, by in shapes.items():
        if rivals := [(by[name][key], name) for name in DURABLE_RIVALS if name in by]:
            ms, name = min(rivals)
            best[shape] = name, by[OURS][key] / ms
    return best


def _against_the_best(shapes: Figures, key: str) -> str:
    rows = [
        [shape, f"**{ratio:.2f}**", name, *(f"{shapes[shape][n][key]:,.0f}" for n in (OURS, name))]
        for shape, (name, ratio) in _best(shapes, key).items()
    ]
    head = [key.capitalize(), "Of the best durable rival", "That rival", "Ours, ms", "Its, ms"]
    return _table(head, rows) if rows else ""


def _verdict(shapes: Figures) -> str:
    if not (best := _best(shapes, "told")):
        return "No durable rival was measured.\n"
    low, *_, high = sorted([ratio for _, ratio in best.values()] * 2)
    span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (low, high)))
    ahead = "; ".join(f"{shape} ({name})" for shape, (name, ratio) in best.items() if ratio > 1)
    return (
        f"Countermand takes **{span}** times as long as the best durable rival in each shape.\n"
        + (f"A rival is ahead at: {ahead}.\n" if ahead else "No durable rival is ahead.\n")
    )


def latency(figures: Figures) -> str:
    """The Markdown of the section "Cancel latency" in docs/performance.md."""
    shapes = figures["shapes"]
    first = next(iter(shapes.values()))
    rows = [
        [name, *("{told:,.0f} / {told_p95:,.0f}".format(**by[name]) for by in shapes.values())]
        for name in first
    ]
    rounds = first[OURS]["n"]
    fewer = "".join(f" ({name}: {by['n']})" for name, by in first.items() if by["n"] != rounds)
    blocks = [
        _verdict(shapes),
        *(
            f"**Not measured: {name}**, because {why}.\n"
            for name, why in figures["missing"].items()
        ),
        "![Time until the last agent is told](latency.svg)\n",
        _against_the_best(shapes, "told"),
        _table(["Told, ms: median / p95", *shapes], rows),
        _against_the_best(shapes, "settled"),
        f"Cancels for each figure: {rounds}{fewer}. Temporal's server: {figures['server']}.\n",
    ]
    return "\n".join(filter(None, blocks))


def others(figures: Figures) -> str:
    rows = []

    def compare(label: str, ours: float, theirs: float, digits: int = 0) -> None:
        against = f"{theirs:,.{digits}f}"
        rows.append([label, f"{ours:,.{digits}f}", against, f"{ours / theirs:.2f}"])

    for name, closed in figures.get("frameworks", {}).items():
        compare(f"{name}: connection closed, ms; tuned", closed["ours"], closed["tuned"])
        if closed["default"] is not None:
            compare(f"{name}: connection closed, ms; default", closed["ours"], closed["default"])
    if idle := figures.get("idle"):
        compare("Cores used with 100 agents idle; tuned", idle[OURS], idle[TUNED], 2)
    if mcp := figures.get("mcp"):
        compare("A run of one MCP call, ms; on a shared process", mcp["warm"], mcp["shared"])
        compare("The same with no spare process, ms; shared", mcp["cold"], mcp["shared"])
    if slots := figures.get("slots"):
        compare(
            "Told with every slot full, ms; slots free",
            *(slots[k]["told"] for k in ("full", "free")),
        )
    if kill := figures.get("kill"):
        compare("Told after a worker's SIGKILL, ms; tuned", kill[OURS]["told"], kill[TUNED]["told"])
    if runs := figures.get("throughput"):
        compare("Runs a second; tuned", runs[OURS]["rate"], runs[TUNED]["rate"], 1)
        compare("History events in a run; tuned", runs[OURS]["events"], runs[TUNED]["events"])
        for who, ms in runs[OURS]["cpu"].items():
            compare(f"CPU for a run, ms: {who}; tuned", ms, runs[TUNED]["cpu"][who])
    if calls := figures.get("effects"):
        for key, what in (("ms", "ms"), ("events", "history events")):
            label = f"An effect call inside a step, {what}; a plain step"
            compare(label, calls["effects"][key], calls["steps"][key], 1)
        label = "An effect call between pauses, history events; a plain step"
        compare(label, calls["spaced"], calls["steps"]["events"], 1)
    for budget, trial in figures.get("resume", {}).items():
        for verb, done in (("resume", "resumed"), ("undo", "undone")):
            what = f"{trial['steps']:,} steps {done}, with {budget}"
            compare(f"{what}, s; running them", trial[verb]["s"], trial["run"]["s"], 1)
            compare(f"{what}, calls; running them", trial[verb]["calls"], trial["run"]["calls"])
    if restart := figures.get("restart"):
        label = f"First undo of {restart['steps']:,} steps after a restart, s"
        compare(f"{label}; hand-written", restart["ours"], restart["plain"], 1)
        compare(f"{label}; its replay alone", restart["ours"], restart["replayer"], 1)
    if replay := figures.get("replay"):
        label = f"A replay of {replay['steps']:,} steps, s of CPU; hand-written"
        compare(label, replay["ours"], replay["plain"], 1)
    for name, loop in figures.get("loops", {}).items():
        label = f"{name}: kB in the store; in the final conversation"
        compare(label, loop["store"] / 1000, loop["conversation"] / 1000)
        rows.append([f"{name}: kB of history a turn", f"{loop['a turn'] / 1000:.1f}", "", ""])
        rows.append([f"{name}: s to its next turn after a kill", f"{loop['pause']:.0f}", "", ""])
    for name, chat in figures.get("chats", {}).items():
        for key, what in (("bytes", "bytes of history and store"), ("ms", "ms")):
            label = f"{name}: a late run of a chat, {what}; an early one"
            compare(label, chat["late"][key], chat["early"][key])
    measures = {"told": "told, ms", "settled": "settled, ms", "mb": "worker's MB"}
    for count in (1000, 10_000) if "scale" in figures else ():
        large, small = figures["scale"][count], figures["scale"][count // 10]
        for key, what in measures.items():
            compare(f"{count:,} agents: {what}; {count // 10:,} agents", large[key], small[key])
    if bulk := figures.get("bulk"):
        for key in ("told", "settled"):
            label = f"1,000 runs cancelled by label: {measures[key]}; one by one"
            compare(label, bulk["by label"][key], bulk["one by one"][key])
        rows.append(["1,000 waiting runs of 3 agents: worker's MB", f"{bulk['mb']:.0f}", "", ""])
    for what, count in figures.get("actions", {}).items():
        rows.append([f"Actions for each run: {what}", f"{count:,.1f}", "", ""])
    for what, count in figures.get("waiting", {}).items():
        rows.append([f"Actions in a day: {what}", f"{count:,.0f}", "", ""])
    *ours, floor = figures.get("start-up", {"": 0}).items()
    for name, ms in ours:
        compare(f"`{name}`, ms; `{floor[0]}`", ms, floor[1])
    return (
        _table(["Measure; what it is set against", "Ours", "Against", "Ratio"], rows)
        if rows
        else ""
    )


def chart(figures: Figures, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "countermand"})
    shapes = figures["shapes"]
    best = _best(shapes, "told")
    figure = Figure(figsize=(10, 5), layout="constrained")
    ratios, times = figure.subplots(1, 2, sharey=True)
    for row, (name, ratio) in enumerate(best.values()):
        ratios.barh(row, ratio, height=0.35, color="C0")
        ratios.text(0.02, row - 0.26, f"{ratio:.2f} of {name}", bbox=_CLEAR, zorder=1.5)
    ratios.axvline(1, color="black", linewidth=1, zorder=1)
    ratios.set_xlim(0, max([1.2, *(1.05 * ratio for _, ratio in best.values())]))
    ratios.set(title="Countermand, of the best durable rival", xlabel="under 1, it is ahead")
    ratios.set_yticks(range(len(shapes)), list(shapes))
    ratios.set_ylim(len(shapes) - 0.5, -0.6)
    names = list(next(iter(shapes.values())))
    for index, name in enumerate(names):
        medians = [by[name]["told"] for by in shapes.values()]
        tails = [by[name]["told_p95"] - by[name]["told"] for by in shapes.values()]
        rows = [row + 0.8 * ((index + 0.5) / len(names) - 0.5) for row in range(len(shapes))]
        marker = "Ddos^v<>x"[index]
        times.errorbar(medians, rows, xerr=[[0] * len(tails), tails], fmt=marker, ms=4, label=name)
    times.set(title="Time until the last agent is told", xlabel="ms: the median, and a line to p95")
    times.set_xscale("log")
    times.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    times.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    times.xaxis.set_minor_formatter(NullFormatter())
    times.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
