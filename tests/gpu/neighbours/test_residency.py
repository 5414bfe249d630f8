import dataclasses
import os
import socket

import psutil
import pytest

from asgi_admission.gpu.neighbours import Neighbours, load_consumers, processes
from asgi_admission.gpu.neighbours.calls import Deadline
from asgi_admission.gpu.neighbours.processes import Port
from tests.gpu.neighbours.stand_ins import resident

from .stand_ins import MIB

NO_SUCH_PID = 2**22 + 1


def shown(neighbours, name):
    entry = neighbours.describe()["consumers"][name]
    return entry["resident_bytes"], entry["reason"]


def test_a_port_or_a_unit_leads_to_descendants_too(street, watch):
    child = street.add("child", holds=1 * MIB, family="child")
    forked = street.add("forked", holds=2 * MIB, family="forked")
    unit = street.add("unit", "systemd", holds=4 * MIB, family="child")
    street.add("named", keys={"url": f"localhost:{street.start(holds=8 * MIB).port}"})
    assert all(each.holder_pid != each.pid for each in (child, forked, unit))
    street.others = {child.pid: 16 * MIB, os.getpid(): 32 * MIB, os.getppid(): 64 * MIB}

    neighbours = watch()

    expected = {"child": 17, "forked": 2, "unit": 4, "named": 8}
    assert resident(neighbours) == {name: mib * MIB for name, mib in expected.items()}
    assert neighbours.describe()["not_reclaimable_bytes"] == 64 * MIB


def test_a_units_control_group_counts_and_a_process_has_one_owner(street, watch, monkeypatch):
    ollama = street.add("ollama", "ollama", holds=1 * MIB)
    street.add("whisper", "systemd", holds=2 * MIB)
    street.entries["twin"] = {"kind": "systemd", "unit": "twin.service"}
    street.systemctl.register("twin.service", ollama.pid)
    group = street.folder / "cgroup/stand-in.slice/whisper.service/workers"
    group.mkdir(parents=True)
    (group / "cgroup.procs").write_text(f"{street.start(holds=4 * MIB).pid}\n0\n")
    monkeypatch.setattr(processes, "CGROUP_ROOTS", [street.folder / "cgroup"])
    street.entries = dict(reversed(street.entries.items()))

    neighbours = watch()

    assert resident(neighbours) == {"ollama": MIB, "whisper": 6 * MIB, "twin": None}
    assert shown(neighbours, "twin")[1] == "its memory is counted for ollama"


def test_this_server_is_never_a_consumer(street, watch):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        url = f"127.0.0.1:{ours.getsockname()[1]}"
        street.entries["port"] = {"kind": "http", "url": url, "unload": "/unload"}
        street.entries["unit"] = {"kind": "systemd", "unit": "us.service"}
        street.systemctl.register("us.service", os.getppid())
        street.systemctl.on("stop", "us.service", "ignore")
        street.others[os.getpid()] = 100 * MIB
        neighbours = watch()
    for name in ("port", "unit"):
        assert shown(neighbours, name) == (None, "it is this server, or what started it")
    assert neighbours.plan(MIB).evict == ()
    assert neighbours.describe()["not_reclaimable_bytes"] == 0


def test_one_that_is_not_running_holds_nothing_even_with_no_figures(street, watch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{closed.getsockname()[1]}"
        street.entries = {kind: {"kind": kind, "url": url} for kind in ("ollama", "comfyui")}
        street.entries["unit"] = {"kind": "systemd", "unit": "off.service"}
        street.systemctl.register("off.service", 0)
        assert resident(watch(lambda: None)) == {"ollama": 0, "comfyui": 0, "unit": 0}


def test_a_look_up_is_kept_until_its_process_ends(street, watch, monkeypatch):
    voice = street.add("voice", holds=MIB)
    whisper = street.add("whisper", "systemd", holds=MIB)
    neighbours = watch()
    monkeypatch.delattr(psutil, "net_connections")
    neighbours.refresh()
    assert resident(neighbours) == {"voice": MIB, "whisper": MIB}
    assert len(street.systemctl.calls("show")) == 1

    voice.stop()
    whisper.stop()
    street.systemctl.register("whisper.service", street.start(holds=2 * MIB).pid)
    neighbours.refresh()
    assert resident(neighbours) == {"voice": 0, "whisper": 2 * MIB}


def test_without_the_drivers_figures_only_ollamas_are_known(street, watch):
    voice = street.add("voice", holds=MIB)
    street.add("ollama", "ollama", holds=2 * MIB)
    whole = street.sample()
    samples = {
        "the device cannot be read": None,
        "WSL has none": dataclasses.replace(whole, processes=None, why_no_processes="WSL has none"),
        "as happens in a container": dataclasses.replace(whole, processes={NO_SUCH_PID: MIB}),
        "no figure for its process": dataclasses.replace(
            whole, processes={voice.pid: None, os.getppid(): None}
        ),
    }
    neighbours = Neighbours(load_consumers(street.write()), iter(samples.values()).__next__)
    for reason in samples:
        neighbours.refresh()
        assert resident(neighbours) == {"voice": None, "ollama": 2 * MIB}
        assert reason in shown(neighbours, "voice")[1]
        assert neighbours.describe()["not_reclaimable_bytes"] is None


def test_a_port_whose_owner_cannot_be_found_is_unknown(street, watch, monkeypatch):
    voice = street.add("voice", holds=MIB)
    street.add("ollama", "ollama", holds=2 * MIB)
    street.others[os.getppid()] = 5 * MIB
    ownerless = [each._replace(pid=None) for each in psutil.net_connections("tcp")]
    name = psutil.Process(voice.pid).name()
    for owner, attribute, value, reason in (
        (psutil, "net_connections", lambda kind: ownerless, "belongs to another user"),
        (psutil, "net_connections", lambda kind: [], "is forwarded, as to a container"),
        (processes, "_GO_BETWEENS", {name}, f"leads only to {name}"),
        (processes, "is_local", lambda address: False, "is on another host"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, attribute, value)
            neighbours = watch()
        assert resident(neighbours) == {"voice": None, "ollama": 2 * MIB}
        assert reason in shown(neighbours, "voice")[1]
        assert neighbours.describe()["not_reclaimable_bytes"] is None


def test_another_users_ollama_is_not_also_counted_as_unlisted(street, watch, monkeypatch):
    street.add("ollama", "ollama", holds=2 * MIB)
    street.others[os.getppid()] = 5 * MIB  # its runner, and 3 MiB of a stranger's
    monkeypatch.setattr(psutil, "net_connections", lambda kind: [])
    assert watch().describe()["not_reclaimable_bytes"] == 3 * MIB


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("unknown", "the system's systemd has no unit other.service"),
        ("error", "systemctl show failed (Failed to show known.service: Access denied)"),
        ("absent", "systemctl cannot be run (No such file or directory)"),
    ],
)
def test_a_unit_that_cannot_be_asked_about_is_unknown(street, watch, monkeypatch, fault, reason):
    unit = "other.service" if fault == "unknown" else "known.service"
    street.entries["whisper"] = {"kind": "systemd", "unit": unit}
    street.systemctl.register("known.service", 0)
    street.systemctl.on("show", "known.service", fault)
    if fault == "absent":
        monkeypatch.setenv("PATH", str(street.folder))
    assert shown(watch(), "whisper") == (None, reason)


def test_a_child_that_held_the_socket_only_until_its_exec_is_not_the_listener(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        searches, real_search = [], psutil.net_connections

        def first_names_a_passing_child(kind):
            searches.append(kind)
            found = real_search(kind)
            return (
                [each._replace(pid=NO_SUCH_PID) for each in found] if len(searches) == 1 else found
            )

        monkeypatch.setattr(psutil, "net_connections", first_names_a_passing_child)
        port = Port(f"http://127.0.0.1:{ours.getsockname()[1]}")
        assert port.processes(Deadline(20)).pids == {os.getpid()}


def test_an_ollama_that_refuses_at_each_of_its_addresses_holds_nothing(street, watch, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))] * 2
        monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **keywords: found)
        street.entries["ollama"] = {"kind": "ollama", "url": f"localhost:{port}"}
        assert shown(watch(), "ollama") == (0, None)
