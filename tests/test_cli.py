import json

import pytest
import torch
from typer.testing import CliRunner

from fastdenoise import SwitchNorm2d
from fastdenoise.bench.measure import list_family_cases
from fastdenoise.cli import app
from fastdenoise.cli.bench import Family
from tests.support.processes import run_python

SMALL = "--device", "cpu", "--seconds", "0", "--match", "2×32×16×16"


@pytest.fixture
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})


def test_help_does_not_import_torch():
    result = run_python("-X", "importtime", "-m", "fastdenoise", "--help")
    assert "bench" in result.stdout
    assert "torch" not in result.stderr


def test_info_gives_the_state_of_every_backend():
    rows = [line.split() for line in invoke("info").output.splitlines()]
    assert ["torch", torch.__version__] in rows
    for family in Family:
        assert [family, "cpu", "ready"] in rows
    assert ["noise", "cuda"] in [row[:2] for row in rows]


def test_bench_prints_and_writes_consistent_figures(uncompiled, tmp_path):
    result = invoke("bench", "norm", *SMALL, "--json", tmp_path / "out.json")
    assert result.exit_code == 0, result.output
    (record,) = json.loads((tmp_path / "out.json").read_text())["results"]
    times = {name: timing["median_ms"] for name, timing in record["timings"].items()}
    assert list(times) == ["ours", "eager", "compiled", "BatchNorm", "copy"]
    assert record["backend"] == "cpu"
    assert record["speedup"] == pytest.approx(min(times["eager"], times["compiled"]) / times["ours"])
    assert 1 < record["saved_bytes"]["ours"] / (2 * 32 * 16 * 16 * 4) < 1.05
    assert f"{record['speedup']:.1f}× as fast" in result.output


def test_bench_goes_on_without_a_working_torch_compile():
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.warns(UserWarning, match="torch.compile failed"),
    ):
        result = invoke("bench", *SMALL)
    assert result.exit_code == 0, result.output
    assert "eager" in result.output
    assert "compiled" not in result.output


def test_bench_does_not_time_a_wrong_result(uncompiled, monkeypatch):
    forward = SwitchNorm2d.forward
    monkeypatch.setattr(SwitchNorm2d, "forward", lambda layer, x: forward(layer, x) * 1.001)
    result = invoke("bench", *SMALL)
    assert result.exit_code == 1
    assert "output is off by 0.001" in result.output


@pytest.mark.parametrize("family", [family for family in Family if family is not Family.conv])
def test_the_default_cases_pass_their_checks(family):
    quick = [case for case in list_family_cases(family, torch.device("cpu")) if case.quick]
    assert quick
    for case in quick:
        case.build().check()


def test_a_convolution_case_passes_its_check_and_none_is_for_a_gpu():
    list_family_cases(Family.conv, torch.device("cpu"))[0].build().check()
    assert not list_family_cases(Family.conv, torch.device("cuda"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["pool"], "'pool' is not one of"), (["--match", "none"], "no case"), (["--json", "a/b.json"], "no directory a")],
)
def test_bench_refuses_bad_arguments_before_it_starts(arguments, message):
    result = invoke("bench", *arguments)
    assert result.exit_code == 2
    assert message in result.output
