"""`fastdenoise bench`."""

import enum
from pathlib import Path
from typing import Annotated

import typer


class Family(enum.StrEnum):
    norm = "norm"
    ohem = "ohem"
    noise = "noise"
    conv = "conv"


class Device(enum.StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def bench(
    op: Annotated[Family | None, typer.Argument(help="Run every case of one op family.", show_default=False)] = None,
    full: Annotated[bool, typer.Option("--full", help="Run every case of every family.")] = False,
    match: Annotated[str, typer.Option(help="Run the cases whose op or name contains this text.")] = "",
    device: Annotated[Device | None, typer.Option(help="The default is the GPU, if there is one.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time spent measuring each case.")] = 2.0,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the results to this file.")] = None,
) -> None:
    """Check each op against float64, then time it against eager and compiled PyTorch.

    With no arguments, runs a few cases within two minutes; most of that is torch.compile.
    """
    import torch
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from fastdenoise.bench import report
    from fastdenoise.bench.case import WrongResultError
    from fastdenoise.bench.measure import list_family_cases, measure_case, prepare_case

    if device is Device.cuda and not torch.cuda.is_available():
        raise typer.BadParameter("torch sees no GPU", param_hint="--device")
    if json and not json.parent.is_dir():
        raise typer.BadParameter(f"there is no directory {json.parent}", param_hint="--json")
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    cases = [
        case
        for family in ([op] if op else Family)
        for case in list_family_cases(family, target)
        if match in f"{case.op} {case.name}" and (case.quick or op or full or match)
    ]
    if not cases:
        raise typer.BadParameter(f"no case contains {match!r}", param_hint="--match")

    results = []
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    # A refreshing thread would take a core from what is being timed.
    with Progress(*columns, auto_refresh=False, transient=True, console=Console(stderr=True)) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, completed=done, description=f"{case.op} {case.name}", refresh=True)
            try:
                results.append(measure_case(case, prepare_case(case), target, seconds))
            except WrongResultError as error:
                raise SystemExit(f"{case.op} {case.name}: {error}") from None
            if json:
                report.write_json(results, json)  # after each case, so that Ctrl-C loses little
    report.print_tables(results, Console())
