"""The plot of a run's log."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from conceptfilter.io import encode_figure

_SCORE_COLUMNS = ("all", "old", "new")


def render_curves(history: Sequence[Mapping[str, float]]) -> bytes:
    """Return an SVG of the losses by epoch, and of the scores if there are any."""
    scores = [name for name in _SCORE_COLUMNS if name in history[0]]
    losses = [name for name in history[0] if name not in ("epoch", "loss", *_SCORE_COLUMNS)]
    panels = {"Weighted loss": losses} | ({"Classifier's accuracy on unlabelled images, %": scores} if scores else {})
    figure = Figure(figsize=(6 * len(panels), 4.5), layout="constrained")
    for position, (title, names) in enumerate(panels.items(), start=1):
        ax = figure.add_subplot(1, len(panels), position, title=title, xlabel="Epoch")
        for name in names:
            values = [row[name] for row in history]
            ax.plot([row["epoch"] for row in history], values, marker=".", markevery=[-1], label=name.replace("_", " "))
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, fontsize="small", ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.14))
    return encode_figure(figure, ".svg")
