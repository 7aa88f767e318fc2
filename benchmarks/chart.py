"""The cost of a call and of a retry, as bars."""

from matplotlib.figure import Figure


def draw(figures, path):
    picture = Figure(figsize=(10, 6), layout="constrained")
    works = [f"{work}, {mode}" for work in ("first call succeeds", "each retry") for mode in ("sync", "async")]
    for axes, work in zip(picture.subplots(2, 2).flat, works, strict=True):
        names, costs = zip(*sorted(figures[work].items(), key=lambda pair: -pair[1]), strict=True)
        bars = axes.barh(names, costs, color=["#c2410c" if name == "holdoff" else "#94a3b8" for name in names])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=work, xlabel="microseconds (lower is better)", xlim=(0, max(costs) * 1.15))
        axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path, dpi=100)
