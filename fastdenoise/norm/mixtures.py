"""Shows which statistics each layer has learned to use."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from fastdenoise._checks import check_module
from fastdenoise.norm.modules import SwitchNorm

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LABELS = "IN", "LN", "BN"


class Shares(NamedTuple):
    """The weight of each statistic. Pickled results hold this name."""

    instance: float
    layer: float
    batch: float


class Mixture(NamedTuple):
    mean: Shares
    var: Shares


class MixtureWeights(dict[str, Mixture]):
    """Each layer's mixture, by the layer's name. Printing it gives a table.

    A value has the fields `mean` and `var`. Each has `instance`, `layer` and `batch`, which sum to 1.
    """

    def __str__(self) -> str:
        width = max(map(len, ["layer", *self]))
        headings = [f"{kind} {label}" for kind in Mixture._fields for label in _LABELS]
        lines = [f"{'layer':<{width}}" + "".join(f"{heading:>9}" for heading in headings)]
        for name, (mean, var) in self.items():
            lines.append(f"{name:<{width}}" + "".join(f"{weight:>9.1%}" for weight in (*mean, *var)))
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """Stacked bars of the weights, layer by layer, as in the paper. Needs matplotlib."""
        from matplotlib import pyplot

        figure, panels = pyplot.subplots(2, sharex=True, figsize=(max(6, len(self) / 5), 5), layout="constrained")
        for index, (panel, title) in enumerate(zip(panels, ("mean", "variance"), strict=True)):
            weights = [mixture[index] for mixture in self.values()]
            for source, label in enumerate(_LABELS):
                heights, bottoms = [row[source] for row in weights], [sum(row[:source]) for row in weights]
                panel.bar(range(len(self)), heights, bottom=bottoms, label=label)
            panel.set(ylabel=f"weight of the {title}", ylim=(0, 1))
        panels[1].set_xticks(range(len(self)), list(self), rotation=90, fontsize="small", parse_math=False)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
        return figure


def _compute_weights(layer: SwitchNorm, logits: Tensor) -> Shares:
    if hasattr(logits, "full_tensor"):  # sharded by FSDP2
        logits = logits.full_tensor()
    values = iter(logits.detach().float().softmax(0).tolist())
    return Shares(*(next(values) if used else 0.0 for used in (layer.using_in, True, layer.using_bn)))


def mixture_weights(model: nn.Module) -> MixtureWeights:
    """Returns the instance (IN), layer (LN) and batch (BN) weights of each SwitchNorm layer's mean and variance.

    Under FSDP2 it gathers the logits, so every process must call it.

    Args:
        model: any module. Without SwitchNorm layers the result is empty.

    Raises:
        TypeError: if `model` is not a module.
    """
    check_module("model", model)
    return MixtureWeights(
        (name, Mixture(_compute_weights(layer, layer.mean_weight), _compute_weights(layer, layer.var_weight)))
        for name, layer in model.named_modules()
        if isinstance(layer, SwitchNorm)
    )
