"""Model files: safetensors, with the architecture, its settings and a format version in the metadata."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdenoise._atomic import replace_atomically
from fastdenoise.models.autoencoder import StackedAutoEncoder
from fastdenoise.models.blind import BlindUNet
from fastdenoise.models.denoiser import Denoiser
from fastdenoise.models.equivariant import EquivariantUNet
from fastdenoise.models.inpainting import InpaintingNetwork
from fastdenoise.models.pseudo_isp import PseudoISP
from fastdenoise.models.unet import FastUNet, PaperUNet

FORMAT_VERSION = 1
BUILT_IN = Path(__file__).with_name("built_in.safetensors")
# The keys are stored in files.
ARCHITECTURES: dict[str, type[nn.Module]] = {
    "BlindUNet": BlindUNet,
    "EquivariantUNet": EquivariantUNet,
    "FastUNet": FastUNet,
    "InpaintingNetwork": InpaintingNetwork,
    "PaperUNet": PaperUNet,
    "PseudoISP": PseudoISP,
    "StackedAutoEncoder": StackedAutoEncoder,
}
_ARCHITECTURE_NAMES = {architecture: name for name, architecture in ARCHITECTURES.items()}
# A checkpoint is a model file with more tensors, under this prefix.
TRAINING_PREFIX = "training/"
_METADATA_KEY = "fastdenoise"


def write_file(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    copies = {
        name: value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, value in tensors.items()
    }
    metadata = {_METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **header})}
    with replace_atomically(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(copies, metadata))


@contextlib.contextmanager
def _open_file(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yields the safetensors reader and the header."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    try:
        # Memory-mapped tensors would change with the file, and truncating it would raise SIGBUS.
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            if (version := header["format_version"]) > FORMAT_VERSION:
                raise ValueError(f"{path} has format version {version}, which needs a newer fastdenoise")
            yield file, header
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a fastdenoise model: it is not a whole safetensors file ({error})") from None
    except (KeyError, TypeError, json.JSONDecodeError):
        raise ValueError(f"{path} is not a fastdenoise model: its metadata does not describe one") from None


def read_header(path: Path) -> dict[str, Any]:
    with _open_file(path) as (_, header):
        return header


def read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with _open_file(path) as (file, header):
        return file.get_tensors(), header


def describe_architecture(model: nn.Module) -> dict[str, Any]:
    """The header fields that rebuild the model. Empty for a custom network."""
    if type(model) not in _ARCHITECTURE_NAMES:
        return {}
    return {"architecture": _ARCHITECTURE_NAMES[type(model)], "settings": model.settings}


def save_model(model: nn.Module, path: str | Path) -> None:
    """Writes one of fastdenoise's networks to a file, atomically.

    Args:
        model: a result of a training function or of `fit_pseudo_isp`.
        path: the safetensors file, which is replaced if it exists.

    Raises:
        TypeError: if `model` is a custom network.
    """
    if not (header := describe_architecture(model)):
        raise TypeError(f"model must be one of {', '.join(ARCHITECTURES)}, got {type(model).__name__}")
    write_file(Path(path), model.state_dict(), header)


class _SkipInitialization(TorchFunctionMode):
    """Skips weight initialization. On meta tensors it imports sympy, which takes longer than denoising a photo."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in (nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_):
            return options["tensor"]
        return arguments[0] if function is Tensor.normal_ else function(*arguments, **(options or {}))


def load_model(path: str | os.PathLike[str] | None = None) -> Any:
    """Returns the network in a file, on the CPU and in evaluation mode. Nothing is unpickled.

    Args:
        path: a model file or a checkpoint; by default the built-in model.

    Raises:
        ValueError: if the file is missing, truncated, not a model, or of a newer format version.
    """
    path = BUILT_IN if path is None else Path(path)
    tensors, header = read_file(path)
    state = {name: value for name, value in tensors.items() if not name.startswith(TRAINING_PREFIX)}
    try:
        with torch.device("meta"), _SkipInitialization():  # the settings cannot claim more memory than the file holds
            model = ARCHITECTURES[header["architecture"]](**header["settings"])
        model.load_state_dict(state, assign=True)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"{path} does not hold a network that fastdenoise knows: {cause}") from None
    if not all(value.isfinite().all() for value in state.values()):
        raise ValueError(f"{path} has weights that are not finite")
    return model.float().eval()


def load_denoiser(path: str | os.PathLike[str] | None = None) -> Denoiser:
    model = load_model(path)
    if not isinstance(model, Denoiser):
        raise ValueError(f"{path} holds a {type(model).__name__}, which is not a denoiser")
    return model
