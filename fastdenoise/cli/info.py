"""`fastdenoise info`."""


def info() -> None:
    """Show versions, the instruction set, the backends, and why any is missing."""
    from rich.console import Console
    from rich.table import Table

    from fastdenoise.environment import describe_machine, list_backend_states

    machine = Table(show_header=False, box=None)
    for name, value in describe_machine().items():
        machine.add_row(name, value)
    backends = Table("ops", "backend", "state", box=None)
    for row in list_backend_states():
        backends.add_row(*row)
    Console(markup=False).print(machine, "", backends)
