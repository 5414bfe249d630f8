"""How each kind of consumer is looked at, and how it is told to let go."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from .calls import BadReply, CallFailed, Deadline, call, get_json
from .consumers import Consumer
from .processes import Port, Processes, Unit

_T = TypeVar("_T")


@dataclass(slots=True)
class Look:
    """What one consumer showed, before it is joined with the driver's figures."""

    processes: Processes = field(default_factory=Processes)
    reported: int | None = None  # the bytes that it says it holds
    failure: str | None = None  # why its residency cannot be known
    busy: bool | None = None
    busy_failure: str | None = None  # why its busy signal could not be read
    is_asleep: bool = False
    last_use: object = None  # changes whenever it has been used

    @classmethod
    def failed(cls, why: str) -> "Look":
        return cls(Processes(doubt=why), failure=why)


class Kind:
    """As it stands, the kinds `http` and `systemd`."""

    def __init__(self, consumer: Consumer) -> None:
        self.consumer = consumer
        self.unit = Unit(consumer.unit, consumer.user) if consumer.unit else None
        self._place = self.unit or Port(consumer.url)

    def look(self, deadline: Deadline) -> Look:
        look = Look(self._place.processes(deadline))
        if look.processes.not_running:
            return Look(busy=False)
        self._ask_what_it_holds(look, deadline)
        try:
            look.busy = self._is_busy(look, deadline)
        except CallFailed as error:
            look.busy = True if isinstance(error, BadReply) else None
            look.busy_failure = str(error)
        return look

    def unload(self, deadline: Deadline) -> None:
        """The memory may come free only later."""
        if self.unit:
            self.unit.systemctl(deadline, "stop")
        else:
            call("POST", self.consumer.unload, deadline, {})

    def _ask_what_it_holds(self, look: Look, deadline: Deadline) -> None:
        """Of most kinds, only the driver can say."""

    def _is_busy(self, look: Look, deadline: Deadline) -> bool | None:
        """What else it learns goes into `look`."""
        if not self.consumer.busy:
            return None
        return get_json(self.consumer.busy, deadline) not in (False, 0)

    def _get(self, path: str, deadline: Deadline, shape: type[_T], what: str) -> _T:
        try:
            return msgspec.convert(get_json(self.consumer.url + path, deadline), shape)
        except msgspec.ValidationError:
            raise BadReply(f"its answer is not {what}") from None


class _Queue(msgspec.Struct):
    queue_running: Any
    queue_pending: Any


class ComfyUI(Kind):
    def unload(self, deadline: Deadline) -> None:
        flags = {"unload_models": True, "free_memory": True}
        call("POST", f"{self.consumer.url}/free", deadline, flags)

    def _is_busy(self, look: Look, deadline: Deadline) -> bool:
        queue = self._get("/queue", deadline, _Queue, "ComfyUI's queue")
        return bool(queue.queue_running or queue.queue_pending or super()._is_busy(look, deadline))


class _Model(msgspec.Struct):
    name: str
    size_vram: int = 0
    expires_at: str = ""


class _Loaded(msgspec.Struct):
    models: list[_Model] | None


class Ollama(Kind):
    def unload(self, deadline: Deadline) -> None:
        refusal = None
        for model in self._on_device(deadline):
            try:
                body = {"model": model.name, "keep_alive": 0}
                call("POST", f"{self.consumer.url}/api/generate", deadline, body)
            except BadReply as error:  # a model that was deleted must not shield the others
                refusal = error
        if refusal:
            raise refusal

    def _ask_what_it_holds(self, look: Look, deadline: Deadline) -> None:
        models = self._on_device(deadline)
        look.reported = sum(model.size_vram for model in models)
        look.last_use = {model.name: model.expires_at for model in models}

    def _on_device(self, deadline: Deadline) -> list[_Model]:
        loaded = self._get("/api/ps", deadline, _Loaded, "Ollama's list of models")
        return [model for model in loaded.models or () if model.size_vram > 0]


_VLLM_LOAD = ("vllm:num_requests_running", "vllm:num_requests_waiting")
_VLLM_USE = "vllm:prompt_tokens_total"


class _Sleep(msgspec.Struct):
    is_sleeping: bool


class Vllm(Kind):
    """Not by `/load`, which says 0 for ever unless the server was told to count."""

    def unload(self, deadline: Deadline) -> None:
        # By default it would abort a request that came after our last look. The header tells a
        # middleware in that server that it may wake again, as it may not from an operator's sleep.
        url = f"{self.consumer.url}/sleep?level=1&mode=wait"
        call("POST", url, deadline, {}, {"x-admission-evicted": "1"})

    def _is_busy(self, look: Look, deadline: Deadline) -> bool:
        metrics = self._metrics(deadline)
        look.last_use = metrics.get(_VLLM_USE)
        if any(metrics[name] for name in _VLLM_LOAD) or super()._is_busy(look, deadline):
            return True
        try:
            look.is_asleep = self._get("/is_sleeping", deadline, _Sleep, "vLLM's").is_sleeping
        except BadReply as error:
            raise BadReply(f"it can sleep only with VLLM_SERVER_DEV_MODE=1: {error}") from None
        return False

    def _metrics(self, deadline: Deadline) -> dict[str, float]:
        """Each summed over its models and engines."""
        text = call("GET", f"{self.consumer.url}/metrics", deadline).decode(errors="replace")
        wanted = (line for line in text.split("\n") if line.startswith((*_VLLM_LOAD, _VLLM_USE)))
        sums: dict[str, float] = defaultdict(float)
        try:
            for family in text_string_to_metric_families("\n".join(wanted)):
                for sample in family.samples:
                    sums[sample.name] += sample.value
        except (ValueError, IndexError):
            raise BadReply("its metrics cannot be read") from None
        if not all(name in sums for name in _VLLM_LOAD):
            raise BadReply("its metrics count no requests, as with --disable-log-stats")
        return sums


def kind_of(consumer: Consumer) -> Kind:
    return {"ollama": Ollama, "comfyui": ComfyUI, "vllm": Vllm}.get(consumer.kind, Kind)(consumer)
