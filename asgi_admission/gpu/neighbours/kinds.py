"""How each kind of consumer is looked at, and how it is told to let go."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import msgspec

from .calls import BadReply, CallFailed, Deadline, NotListening, get_json, post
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


def kind_of(consumer: Consumer) -> Kind:
    if consumer.kind == "systemd":
        return Systemd(consumer)
    if consumer.kind == "ollama":
        return Ollama(consumer, Port(consumer.url))
    return (ComfyUI if consumer.kind == "comfyui" else Http)(consumer, Port(consumer.url))
