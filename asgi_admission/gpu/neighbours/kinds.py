"""How each kind of consumer is looked at, and how it is told to let go."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from .calls import BadReply, CallFailed, Deadline, NotListening, get, get_json, post
from .consumers import Consumer
from .processes import Port, Processes, Unit


@dataclass(frozen=True, slots=True)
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


class Kind(ABC):
    def __init__(self, consumer: Consumer, place: Port | Unit) -> None:
        self.consumer = consumer
        self._place = place

    def look(self, deadline: Deadline) -> Look:
        processes = self._place.processes(deadline)
        if processes.not_running:
            return Look(busy=False)
        busy, busy_failure = self._ask_if_busy(deadline)
        return Look(processes, busy=busy, busy_failure=busy_failure)

    @abstractmethod
    def unload(self, deadline: Deadline) -> None:
        """The memory may come free only later."""

    def _ask_if_busy(self, deadline: Deadline) -> tuple[bool | None, str | None]:
        try:
            return self._is_busy(deadline), None
        except BadReply as error:
            return True, str(error)
        except CallFailed as error:
            return None, str(error)

    def _is_busy(self, deadline: Deadline) -> bool | None:
        if not self.consumer.busy:
            return None
        return get_json(self.consumer.busy, deadline) not in (False, 0)


class Http(Kind):
    def unload(self, deadline: Deadline) -> None:
        post(self.consumer.unload, {}, deadline)


class Systemd(Kind):
    def __init__(self, consumer: Consumer) -> None:
        self.unit = Unit(consumer.unit, consumer.user)
        super().__init__(consumer, self.unit)

    def unload(self, deadline: Deadline) -> None:
        self.unit.stop(deadline)


class ComfyUI(Kind):
    def unload(self, deadline: Deadline) -> None:
        flags = {"unload_models": True, "free_memory": True}
        post(f"{self.consumer.url}/free", flags, deadline)

    def _is_busy(self, deadline: Deadline) -> bool:
        queue = get_json(f"{self.consumer.url}/queue", deadline)
        if not isinstance(queue, dict) or not {"queue_running", "queue_pending"} <= queue.keys():
            raise BadReply("its answer is not ComfyUI's queue")
        return bool(queue["queue_running"] or queue["queue_pending"] or super()._is_busy(deadline))


class _Model(msgspec.Struct):
    name: str
    size_vram: int = 0
    expires_at: str = ""


class _Loaded(msgspec.Struct):
    models: list[_Model] | None


class Ollama(Kind):
    def look(self, deadline: Deadline) -> Look:
        try:
            models = self._on_device(deadline)
        except NotListening:
            return Look(reported=0, busy=False)
        try:
            processes = self._place.processes(deadline)  # so that nobody else is credited with them
        except CallFailed as error:
            processes = Processes(doubt=str(error))
        busy, busy_failure = self._ask_if_busy(deadline)
        return Look(
            processes,
            reported=sum(model.size_vram for model in models),
            busy=busy,
            busy_failure=busy_failure,
            last_use={model.name: model.expires_at for model in models},
        )

    def unload(self, deadline: Deadline) -> None:
        refusal = None
        for model in self._on_device(deadline):
            try:
                body = {"model": model.name, "keep_alive": 0}
                post(f"{self.consumer.url}/api/generate", body, deadline)
            except BadReply as error:  # a model that was deleted must not shield the others
                refusal = error
        if refusal:
            raise refusal

    def _on_device(self, deadline: Deadline) -> list[_Model]:
        try:
            loaded = msgspec.convert(get_json(f"{self.consumer.url}/api/ps", deadline), _Loaded)
        except msgspec.ValidationError:
            raise BadReply("its answer is not Ollama's list of models") from None
        return [model for model in loaded.models or () if model.size_vram > 0]


_VLLM_LOAD = ("vllm:num_requests_running", "vllm:num_requests_waiting")
_VLLM_USE = "vllm:prompt_tokens_total"


class Vllm(Kind):
    """Not by `/load`, which says 0 for ever unless the server was told to count."""

    _is_asleep = False
    _tokens_seen: float | None = None

    def look(self, deadline: Deadline) -> Look:
        self._is_asleep = False
        look = super().look(deadline)
        return replace(look, is_asleep=self._is_asleep, last_use=self._tokens_seen)

    def unload(self, deadline: Deadline) -> None:
        # By default it would abort a request that came after our last look. The header tells a
        # middleware in that server that it may wake again, as it may not from an operator's sleep.
        url = f"{self.consumer.url}/sleep?level=1&mode=wait"
        post(url, {}, deadline, {"x-admission-evicted": "1"})

    def _is_busy(self, deadline: Deadline) -> bool:
        metrics = self._metrics(deadline)
        self._tokens_seen = metrics.get(_VLLM_USE)
        if any(metrics[name] for name in _VLLM_LOAD) or super()._is_busy(deadline):
            return True
        try:
            answer = get_json(f"{self.consumer.url}/is_sleeping", deadline)
        except BadReply as error:
            raise BadReply(f"it can sleep only with VLLM_SERVER_DEV_MODE=1: {error}") from None
        if not isinstance(answer, dict) or "is_sleeping" not in answer:
            raise BadReply("its answer does not say whether it sleeps")
        self._is_asleep = bool(answer["is_sleeping"])
        return False

    def _metrics(self, deadline: Deadline) -> dict[str, float]:
        """Each summed over its models and engines."""
        lines = get(f"{self.consumer.url}/metrics", deadline).decode(errors="replace").split("\n")
        wanted = "\n".join(line for line in lines if line.startswith((*_VLLM_LOAD, _VLLM_USE)))
        sums: dict[str, float] = defaultdict(float)
        try:
            for family in text_string_to_metric_families(wanted):
                for sample in family.samples:
                    sums[sample.name] += sample.value
        except (ValueError, IndexError):
            raise BadReply("its metrics cannot be read") from None
        if not all(name in sums for name in _VLLM_LOAD):
            raise BadReply("its metrics count no requests, as with --disable-log-stats")
        return sums


def kind_of(consumer: Consumer) -> Kind:
    if consumer.kind == "systemd":
        return Systemd(consumer)
    on_a_port: dict[str, Callable[[Consumer, Port], Kind]] = {
        "ollama": Ollama,
        "comfyui": ComfyUI,
        "vllm": Vllm,
        "http": Http,
    }
    return on_a_port[consumer.kind](consumer, Port(consumer.url))
