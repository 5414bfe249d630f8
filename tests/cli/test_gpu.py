import argparse
import json
import os

import pynvml
import pytest

from asgi_admission.cli import gpu
from asgi_admission.cli.errors import CommandError
from tests.gpu.fake_card import GIB, MIB, NO_SUCH_PID, FakeGpu, card, gpu_id
from tests.gpu.models import LLAMA_8B, QWEN_35
from tests.gpu.neighbours.stand_ins import Street

__all__ = ["card"]


@pytest.fixture
def command(capsys):
    """Runs it, and gives its lines with single spaces."""

    def command(*arguments):
        parser = argparse.ArgumentParser()
        gpu.add_arguments(parser)
        assert gpu.run(parser.parse_args(map(str, arguments))) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return command


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return tmp_path


def test_it_shows_the_cards_and_who_holds_the_tightest(card, command):
    card.set(gpus=[FakeGpu(), FakeGpu(processes={NO_SUCH_PID: 4 * GIB})])
    lines = command()
    assert lines[2] == f"Stand-in GPU 24,576 MiB 20,480 MiB {gpu_id(1)}"
    assert (
        "Room for requests on the tightest card: 19,456 MiB, after 1,024 MiB headroom" in lines[4]
    )
    assert f"{NO_SUCH_PID} 4,096 MiB (not visible from here)" in lines


def test_it_counts_the_requests_that_fit(card, command, model, monkeypatch):
    card.set(used=14 * GIB)
    assert "8,192 1,024 MiB 9" in command("--model", model, "--tokens", 8192)
    monkeypatch.setenv("ADMISSION_MODEL", str(model))
    monkeypatch.setenv("ADMISSION_REQUEST_MEMORY", "1GiB")
    monkeypatch.setenv("ADMISSION_HEADROOM", "3GiB")
    assert {"8,192 2,048 MiB 3", "131,072 17,408 MiB 0"} <= set(command())


def test_the_override_wins_over_a_model(card, command, monkeypatch):
    monkeypatch.setenv("ADMISSION_KV_BYTES_PER_TOKEN", "1MiB")
    assert "1,024 1,024 MiB 23" in command("--model", "not/understood", "--tokens", 1024)


def test_a_fixed_need_alone_is_counted_too(card, command, monkeypatch):
    monkeypatch.setenv("ADMISSION_REQUEST_MEMORY", "4GiB")
    assert "any 4,096 MiB 5" in command()


def test_the_kv_cost_takes_no_gpu(card, command, model):
    card.set(init_error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    (model / "config.json").write_text(json.dumps(QWEN_35))
    lines = command("--model", model)
    assert lines[1:3] == ["20,480 bytes a token", "and 61.4 MiB of state for each request"]
    assert "Driver Not Loaded" in lines[-2]
    with pytest.raises(CommandError, match="Driver Not Loaded") as caught:
        command()
    assert caught.value.exit_status == 1


def test_a_hung_driver_does_not_hang_the_command(card, command, monkeypatch):
    monkeypatch.setattr(gpu, "DRIVER_SECONDS", 0.02)
    card.set(delay=30)
    with pytest.raises(CommandError, match="did not answer"):
        command()


def test_it_reads_the_source_that_is_set(command, monkeypatch):
    pytest.importorskip("mlx.core")
    monkeypatch.setenv("ADMISSION_MEMORY", "mlx")
    assert command()[0] == "Memory, from mlx"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tokens", "10"], "needs --model"),
        (["--model", "absent.json"], "'absent.json' was not found"),
        (["--consumers", "absent.toml"], "absent.toml: cannot be read"),
    ],
)
def test_bad_input_is_named(command, arguments, cause):
    with pytest.raises(CommandError, match=cause):
        command(*arguments)


@pytest.mark.parametrize("arguments", [("--tokens", "0"), ("--tokens", "1.5"), ("--need", "lots")])
def test_a_bad_figure_is_named(command, capsys, arguments):
    with pytest.raises(SystemExit):
        command(*arguments)
    assert f"{arguments[0]}: '{arguments[1]}' is not a" in capsys.readouterr().err


def test_it_says_what_would_be_evicted_and_evicts_nothing(card, command, tmp_path, monkeypatch):
    monkeypatch.setenv("ADMISSION_HEADROOM", "0")
    with Street(tmp_path, monkeypatch) as street:
        voice = street.add("voice", holds=1996 * MIB)
        card.set(total=13_086 * MIB, processes=street.processes() | {os.getppid(): 500 * MIB})
        lines = command("--consumers", street.write(), "--need", "11000MiB")
        assert "voice http 1,996 MiB idle" in lines
        assert "A need of 11,000 MiB is 410 MiB short. Would evict: voice." in lines

        monkeypatch.setenv("ADMISSION_CONSUMERS", str(street.write()))
        verdict, why = command("--need", "13000MiB")[-3:-1]
        assert verdict.endswith("Nothing would be evicted.")
        assert "would free only 1,996 MiB" in why
        assert "fits now" in command("--need", "1GiB")[-2]
        assert voice.requests() == []
