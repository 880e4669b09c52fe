"""Draw a bar for each cup."""

from matplotlib.figure import Figure


def bars(cups: list[str], half_lives: list[float], out: str) -> None:
    figure = Figure(figsize=(6, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(cups, half_lives, color="steelblue"), padding=3)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.set_xlabel("minutes to lose half its heat")
    figure.savefig(out)
