"""One GPU's measurements, their file, and the source that answers from them. docs/recordings.md has the format."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import msgspec

from tcwork.kinds import from_dict, own_code_of, program_for, source_hash
from tcwork.kinds.operators import Workload
from tcwork.model.code_hash import Code, released
from tcwork.model.errors import BadInput, TcworkError
from tcwork.model.experiment import Experiment
from tcwork.model.fields import Value
from tcwork.model.files import digest, read_versioned, write_whole
from tcwork.model.measurement import OLDER_CODE, WARM_L2, Device, Kernel, Measurement, TimingMethod
from tcwork.model.probe import Probe, ProbeResult, Progress, silent
from tcwork.sources.machine import counters_wanted

SHIPPED = Path(__file__).parents[1] / "recordings" / "nvidia-h100-80gb-hbm3.json"
FORMAT, VERSION = "tcwork-recording", 3
# An entry is a row of these. A refusal's come first, since empty ones at the end are left out.
_COLUMNS = (
    *("status", "library_calls", "attempts", "stage", "reason"),
    *("kernels", "gpu_us", "quartiles_us", "wall_us", "timed_calls", "correct", "error", "tolerance"),
    *("source_hash", "matrix_opcodes", "resources", "profile", "gpu_was_shared", "compiled", "cublas_us"),
    "timing_method",
)
_KERNEL_COLUMNS = ("name", "gpu_us", "launches", "counted_matrix_math")
_SHARED_LISTS = ("attempts", "library_calls")
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=msgspec.to_builtins).encode


class _StoredProbe(msgspec.Struct, omit_defaults=True):
    source_hash: str
    values: dict[str, Any]
    gpu_was_shared: bool = False
    timing_method: TimingMethod | None = WARM_L2


class _File(TypedDict):
    date: str
    device: Device
    shared: dict[str, Any]
    entries: dict[str, msgspec.Raw] | list[dict[str, Any]]  # a list in version 1
    probes: NotRequired[dict[str, _StoredProbe]]


class OutdatedReading(ProbeResult):
    """A probe's result that was recorded with an earlier version of its code."""

    @property
    def warnings(self) -> tuple[str, ...]:
        return (*super().warnings, OLDER_CODE)


class Recording:
    """The measurements of one GPU. Entries are decoded on demand, so that opening a recording is quick."""

    def __init__(self, device: Device, date: str, path: Path) -> None:
        self.device, self.date, self.path = device, date, path
        self._rows: dict[str, msgspec.Raw] = {}  # by the experiment's name
        self._shared: dict[str, Any] = {}  # names, reasons and call lists recur, so each is stored once
        self._probes: dict[str, _StoredProbe] = {}
        self._settings_by_kind: dict[str, list[frozenset[str]]] = {}
        self._every_setting_by_kind: dict[str, frozenset[str]] = {}

    @classmethod
    def load(cls, path: Path) -> Recording:
        file = read_versioned(path, "recording", FORMAT, VERSION, _File)
        recording = cls(file["device"], file["date"], path)
        recording._shared, recording._probes = file["shared"], file.get("probes", {})
        if isinstance(file["entries"], dict):
            recording._rows = file["entries"]
        else:
            with recording._reporting_damage("an entry"):
                recording._rows = {_name(entry["experiment"]): _row(entry) for entry in file["entries"]}
        return recording

    def save(self) -> None:
        """Writes a line for each entry, sorted, so that two recordings can be diffed."""
        tables = {
            "entries": {name: msgspec.json.format(row, indent=-1).decode() for name, row in self._rows.items()},
            "probes": {name: _to_json(probe) for name, probe in self._probes.items()},
            "shared": {key: _to_json(value) for key, value in self._shared.items()},
        }
        parts = [_to_json({"format": FORMAT, "version": VERSION, "date": self.date, "device": self.device})[1:-1]]
        for title, table in tables.items():
            lines = ",\n".join(f"{_to_json(name)}:{table[name]}" for name in sorted(table))
            parts.append(f'"{title}":{{\n{lines}\n}}')
        write_whole(self.path, "{" + ",\n".join(parts) + "}\n")

    def __len__(self) -> int:
        return len(self._rows)

    def experiments(self, of_kind: str | None = None) -> Iterator[Experiment]:
        """Those of its entries that this version of tcwork accepts."""
        for kind, *pairs in map(str.split, self._rows):
            if of_kind in (None, kind):
                with suppress(BadInput):
                    yield from_dict({"kind": kind} | dict(pair.split("=") for pair in pairs))

    def settings(self, kind: str) -> Sequence[frozenset[str]]:
        """For each entry of this kind, the fields that differ from their defaults, as texts such as "k=64"."""
        if kind not in self._settings_by_kind:
            words = (name.split() for name in self._rows if name.startswith(kind))
            self._settings_by_kind[kind] = [frozenset(each[1:]) for each in words if each[0] == kind]
        return self._settings_by_kind[kind]

    def every_setting(self, kind: str) -> frozenset[str]:
        """Every setting that an entry of this kind has."""
        if kind not in self._every_setting_by_kind:
            self._every_setting_by_kind[kind] = frozenset().union(*self.settings(kind))
        return self._every_setting_by_kind[kind]

    def add(self, experiment: Experiment, measurement: Measurement) -> None:
        entry, code = measurement.to_dict(), _own_code(experiment)
        entry["source_hash"] = code and code.hash
        entry["kernels"] = [[self._share(kernel.pop("name")), *kernel.values()] for kernel in entry["kernels"]]
        for name in _SHARED_LISTS:
            entry[name] = entry[name] and self._share(" ".join(map(self._share, entry[name])))
        if entry["reason"] is not None:
            entry["reason"] = self._share(entry["reason"])
        for name in ("error", "tolerance"):
            entry[name] = entry[name] and float(f"{entry[name]:.4g}")
        for name in ("kernels", "timed_calls", "gpu_was_shared", *_SHARED_LISTS):
            entry[name] = entry[name] or None
        self._rows[_name(experiment.to_dict())] = _row(entry)
        self._settings_by_kind.clear()
        self._every_setting_by_kind.clear()

    def get(self, experiment: Experiment) -> Measurement | None:
        """Its measurement; None if it was not recorded. It is labelled if the code of our kernel has changed since."""
        row = self._rows.get(_name(experiment.to_dict()))
        if row is None:
            return None
        with self._reporting_damage(experiment):
            measurement = self._decode(row)
        if measurement.source_hash == (current := source_hash(experiment)):
            return measurement
        if measurement.source_hash and _has_same_code(experiment, measurement.source_hash):
            return dataclasses.replace(measurement, source_hash=current)
        return dataclasses.replace(measurement, code_has_changed=True)

    def add_reading(self, probe: Probe, reading: ProbeResult) -> None:
        self._probes[probe.name] = _StoredProbe(
            probe.code.hash, reading.values, reading.gpu_was_shared, reading.timing_method
        )

    def reading(self, probe: Probe) -> ProbeResult | None:
        """Its result; None if it was not recorded. It is labelled if its code has changed since."""
        stored = self._probes.get(probe.name)
        if stored is None:
            return None
        result = ProbeResult if probe.code.has_hash(stored.source_hash) else OutdatedReading
        method = stored.timing_method if probe.uses_timer else None
        return result(self.device, stored.values, stored.gpu_was_shared, method)

    def add_replay(self, workload: Workload, timed: Measurement) -> None:
        key = _replay_key(workload)
        values = {"gpu_us": timed.gpu_us, "kernels": [[k.name, k.gpu_us, k.launches] for k in timed.kernels]}
        self._probes[f"replay-{key}"] = _StoredProbe(key, values, timed.gpu_was_shared, timed.timing_method)

    def replay(self, workload: Workload) -> Measurement | None:
        """The timing of this operator call; None if it was not recorded."""
        if (stored := self._probes.get(f"replay-{_replay_key(workload)}")) is None:
            return None
        with self._reporting_damage("a replay"):
            kernels, gpu_us = tuple(Kernel(*kernel) for kernel in stored.values["kernels"]), stored.values["gpu_us"]
        return Measurement(
            "ran",
            self.device,
            kernels,
            gpu_us,
            gpu_was_shared=stored.gpu_was_shared,
            timing_method=stored.timing_method,
        )

    @cached_property
    def _keys_of_shared(self) -> dict[str, str]:
        return {_to_json(value): key for key, value in self._shared.items()}

    def _share(self, value: Any) -> str:
        key = self._keys_of_shared.setdefault(_to_json(value), f"{len(self._shared):x}")
        self._shared[key] = value
        return key

    def _decode(self, row: msgspec.Raw) -> Measurement:
        values = zip(_COLUMNS, msgspec.json.decode(row, type=list), strict=False)
        entry = {name: value for name, value in values if value is not None}
        entry["kernels"] = [
            dict(zip(_KERNEL_COLUMNS, [self._shared[key], *numbers], strict=True))
            for key, *numbers in entry.get("kernels", ())
        ]
        for name in entry.keys() & _SHARED_LISTS:
            keys = self._shared[entry[name]]  # a list, in version 1
            entry[name] = [self._shared[key] for key in (keys.split() if isinstance(keys, str) else keys)]
        if "reason" in entry:
            entry["reason"] = self._shared[entry["reason"]]
        if "gpu_us" in entry:
            entry.setdefault("timing_method", WARM_L2)
        measurement = Measurement.from_dict(entry | {"device": self.device})
        if measurement.status == "not-recorded" or (measurement.status == "ran" and entry["gpu_us"] < 0):
            raise ValueError(f"status {measurement.status!r} with a time of {measurement.gpu_us}")
        return measurement

    @contextmanager
    def _reporting_damage(self, place: object) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, msgspec.ValidationError) as error:
            raise BadInput(f"The recording {self.path} is damaged at {place} ({error!r}).") from None


class Replay:
    """The source that answers from a recording."""

    name: Literal["recorded"] = "recorded"

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def stages(self, experiment: Experiment) -> Iterator[Measurement]:
        measurement = self.recording.get(experiment) or Measurement("not-recorded", self.recording.device)
        yield measurement if counters_wanted() else measurement.with_counters({})

    def probe(self, probe: Probe, progress: Progress = silent) -> ProbeResult:
        if reading := self.recording.reading(probe):
            return reading
        raise TcworkError(f"{self.recording.path} lacks the {probe.name} probe. Run `tcwork record` on its GPU again.")

    def replay(self, workload: Workload) -> Measurement:
        if measurement := self.recording.replay(workload):
            return measurement
        raise TcworkError(f"{self.recording.path} lacks the replay of this {workload.folder} call.")

    def device(self) -> Device:
        return self.recording.device


class RulesOnly:
    """The source for a GPU that has no recording, so that only the rules can speak."""

    name: Literal["recorded"] = "recorded"

    def __init__(self, device: Device) -> None:
        self._device = device

    def stages(self, experiment: Experiment) -> Iterator[Measurement]:
        yield Measurement("not-recorded", self._device)

    def replay(self, workload: Workload) -> Measurement:
        raise TcworkError(f"There is no recording of the {self._device.name}.")

    def device(self) -> Device:
        return self._device


def _own_code(experiment: Experiment) -> Code | None:
    own = own_code_of(experiment)
    if own is None:
        return None
    return Code(cuda=own.source) if own.is_cuda else Code(own.source)


def _has_same_code(experiment: Experiment, stored_hash: str) -> bool:
    """Whether our kernel differs from the recorded one only in its comments."""
    code, program = _own_code(experiment), program_for(experiment)
    if code and code.python and program:  # Triton
        as_released = Code(released()["triton_opening"] + code.python.removeprefix(program.opening))
        if digest(as_released.python) == stored_hash:
            return as_released.hash == code.hash
    return code is not None and code.has_hash(stored_hash)


def _replay_key(workload: Workload) -> str:
    """The key under which recordings hold this replay, so its spelling never changes."""
    return digest(f"readings = replay({workload.folder!r}, {dict(workload.arguments)!r})")


def _name(fields: Mapping[str, Value]) -> str:
    """An experiment's name, as `tcwork run` takes it."""
    pairs = sorted(f"{name}={value}" for name, value in fields.items() if name != "kind")
    return " ".join([str(fields["kind"]), *pairs])


def _row(entry: Mapping[str, Any]) -> msgspec.Raw:
    row = list(map(entry.get, _COLUMNS))
    while row and row[-1] is None:
        row.pop()
    return msgspec.Raw(_to_json(row))
