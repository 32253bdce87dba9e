"""The figures as Markdown tables, and one chart."""

from pathlib import Path

from dev.benchmarks.contenders import BUTTON, DEFAULT, OURS, TUNED
from dev.benchmarks.trials import Figures


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def latency(figures: Figures) -> str:
    names = list(next(iter(figures.values())))
    told = [
        [shape, *(f"{by[n]['told']:,.0f} / {by[n]['told_p95']:,.0f}" for n in names)]
        for shape, by in figures.items()
    ]
    ratios = [
        [
            shape,
            f"{by[OURS]['told'] / by[TUNED]['told']:.2f}",
            f"{by[BUTTON]['told'] / by[TUNED]['told']:.2f}",
            f"{by[DEFAULT]['told'] / by[OURS]['told']:.0f}" if DEFAULT in by else "",
            f"{by[OURS]['settled']:,.0f} / {by[TUNED]['settled']:,.0f}",
            f"{by[OURS]['settled'] / by[TUNED]['settled']:.2f}",
        ]
        for shape, by in figures.items()
    ]
    head = ["Shape", "Told, of tuned", "By Temporal's cancel"]
    head += ["Times faster than default", "Settled, ms: ours / tuned"]
    return (
        _table(["Told, ms: median / p95", *names], told)
        + "\n"
        + _table([*head, "Settled, of tuned"], ratios)
    )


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
    for name, loop in figures.get("loops", {}).items():
        label = f"{name}: kB in the store; in the final conversation"
        compare(label, loop["store"] / 1000, loop["conversation"] / 1000)
        rows.append([f"{name}: kB of history a turn", f"{loop['a turn'] / 1000:.1f}", "", ""])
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
    from matplotlib.ticker import StrMethodFormatter

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "countermand"})
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    names = list(next(iter(figures.values())))
    for index, name in enumerate(names):
        medians = [by[name]["told"] for by in figures.values()]
        tails = [by[name]["told_p95"] - by[name]["told"] for by in figures.values()]
        rows = [row + (index - 2.5) * 0.12 for row in range(len(figures))]
        axes.errorbar(
            medians, rows, xerr=[[0] * len(tails), tails], fmt="Ddos^v"[index], label=name
        )
    axes.set(xscale="log", xlabel="ms until the last agent is told: the median, and a line to p95")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_yticks(range(len(figures)), list(figures))
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
