"""The changes that can be tried in place. Each is its lines of code: a trial runs them exactly as they are printed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from tcwork.auditing.capture.callers import has_stacked_experts, is_scripted, module_with
from tcwork.diagnosis import pasted
from tcwork.diagnosis.step_modes import describe_waits
from tcwork.diagnosis.switches import (
    CUDA_GRAPH,
    FUSED_ATTENTION,
    FUSED_OPTIMIZER,
    GROUPED_EXPERTS,
    STATIC_CACHE,
    SWITCHES,
    Switch,
)
from tcwork.model import gpus
from tcwork.model.dtypes import DTYPES
from tcwork.model.measurement import Device
from tcwork.model.place import describe_places
from tcwork.tuning.graphs import GRAPHS_ATTRIBUTE
from tcwork.tuning.survey import MatrixCall, Survey

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_CAPTURABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop)
_MOST_LISTED_LAYERS, _MOST_PADDED_SIZES = 3, 3
_PADDING_MARK = "uses_padding"


@dataclass(frozen=True)
class Candidate:
    id: str
    title: str
    statements: str
    where: str = ""
    definitions: tuple[str, ...] = ()  # the imports and functions that the statements need
    marks: tuple[str, ...] = ()  # the attributes that it gives to the modules whose `forward` it wraps
    optimizers: tuple[torch.optim.Optimizer, ...] = ()  # whose options it sets
    costs_precision: bool = False
    fallback_for: str = ""  # it is tried only if that candidate was wrong, or could not be run
    context: str = ""  # the context manager that it puts around the whole step, if it does
    compiles: bool = False
    hides_modules: bool = False  # whether hooks on the modules no longer run
    is_global: bool = False  # whether other threads would get it too
    wraps_the_model: bool = False  # and so must come after the lines for its layers, in case it is one itself
    is_a_graph: bool = False  # which goes around all else
    needs_a_scaler: bool = False  # a trial stands in for it, since the user must edit the step to add one
    obstacle: str = ""  # why it cannot be tried
    padded: frozenset[nn.Module] = frozenset()  # the layers that it pads in each call, for want of the right size

    @property
    def is_autocast(self) -> bool:
        return self.id.startswith("autocast")

    @property
    def line(self) -> str:
        return code_of([self])


def in_order(candidates: Sequence[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: (candidate.is_a_graph, candidate.wraps_the_model))


def code_of(candidates: Sequence[Candidate]) -> str:
    definitions = dict.fromkeys(text for candidate in candidates for text in candidate.definitions)
    imports_first = sorted(definitions, key=lambda text: "\n" in text)
    return "\n".join([*imports_first, *(candidate.statements for candidate in in_order(candidates))])


@dataclass(frozen=True)
class Candidates:
    """The changes to try: those that suit what a survey saw."""

    survey: Survey
    gpu: Device
    device_type: str
    step_name: str  # empty for a lambda
    optimizers: Mapping[str, torch.optim.Optimizer]  # by the user's expression for each
    unfused: Sequence[str]  # of these
    wraps_the_step: bool  # whether a line can, which it cannot for the body of a loop
    suits_a_graph: bool

    def __iter__(self) -> Iterator[Candidate]:
        yield from self._implementations()
        yield from self._switches(costs_precision=False)
        yield from self._padding()
        yield from self._fused_optimizers()
        yield from self._graphs()
        yield from self._cudnn_attention()
        yield from self._switches(costs_precision=True)
        yield from self._autocast()
        yield from self._cudnn_benchmark()

    def compiled(self) -> Iterator[Candidate]:
        """The ways to compile: the models, and then all of the step, with its loss and its optimizer."""
        if self._wraps_modules():
            yield replace(self._wrapping("compile", "torch.compile", "torch.compile", ""), compiles=True)
        if self.wraps_the_step:
            id, step = "compile-step" if self._wraps_modules() else "compile", self.step_name or "step"
            # torch.compile would move the step counts to the GPU by itself, and compile again after each undo.
            names = [name for name, each in self.optimizers.items() if "capturable" in each.defaults]
            options = dict.fromkeys(names if self.device_type == "cuda" else (), "capturable")
            line = f"{step} = torch.compile({step})"
            candidate = Candidate(id, "torch.compile of the step", line, compiles=True, hides_modules=True)
            yield self._with_options(candidate, options)

    def _fused_optimizers(self) -> Iterator[Candidate]:
        if names := [name for name in self.unfused if _can_be_fused(self.optimizers[name], self.device_type)]:
            candidate = Candidate(FUSED_OPTIMIZER.id, FUSED_OPTIMIZER.title, "", "; ".join(names))
            yield self._with_options(candidate, dict.fromkeys(names, "fused"))

    def _with_options(self, candidate: Candidate, options: Mapping[str, str]) -> Candidate:
        """Puts lines in front of it that switch on an option of each of these optimizers."""
        lines = [f"set_options({name}, {option}=True)" for name, option in options.items()]
        return replace(
            candidate,
            statements="\n".join([*lines, candidate.statements]).strip(),
            definitions=(*candidate.definitions, *(FUSED_OPTIMIZER.definitions if lines else ())),
            optimizers=tuple(self.optimizers[name] for name in options),
        )

    def _graphs(self) -> Iterator[Candidate]:
        if not self.suits_a_graph:
            return
        if self.survey.generates:
            names = [name for name, model in self._outermost().items() if hasattr(model, "_sample")]
            if lines := "\n".join(STATIC_CACHE.statements.format(model=name) for name in names):
                described = STATIC_CACHE.id, STATIC_CACHE.title, lines, "; ".join(names), STATIC_CACHE.definitions
                yield Candidate(*described, marks=(GRAPHS_ATTRIBUTE,), is_a_graph=True)
            return
        if self.wraps_the_step:
            yield self._graphed_step()
        if self._wraps_modules():
            wrapper = "functools.partial(graphed, model={model})"
            graph = self._wrapping("graphed-model", "A CUDA graph of the model", wrapper, "; ".join(self._outermost()))
            definitions, whole = (CUDA_GRAPH.definition, *graph.definitions), CUDA_GRAPH.id * self.wraps_the_step
            yield replace(graph, definitions=definitions, is_a_graph=True, fallback_for=whole)

    def _graphed_step(self) -> Candidate:
        must_wait = self.survey.waits and not self.survey.returns_numbers  # which a graph can read after its replay
        options, obstacle = {}, describe_waits(self.survey.waiting_lines) if must_wait else ""
        for name, optimizer in ((name, self.optimizers[name]) for name in self.unfused):
            options[name] = "fused" if _can_be_fused(optimizer, self.device_type) else "capturable"
            if options[name] == "capturable" and type(optimizer) not in _CAPTURABLE:
                obstacle = obstacle or f"A graph cannot hold the step of {type(optimizer).__name__}."
        line = CUDA_GRAPH.statements.format(model=self.step_name or "step")
        graph = Candidate(CUDA_GRAPH.id, CUDA_GRAPH.title, line, "", CUDA_GRAPH.definitions, obstacle=obstacle)
        return self._with_options(replace(graph, is_a_graph=True), options)

    def _implementations(self) -> Iterator[Candidate]:
        """The faster kernels that Hugging Face's and timm's models have a switch for."""
        callers = self.survey.callers
        eager = [
            model
            for model in self._hugging_face_models("set_attn_implementation")
            if model.config._attn_implementation == "eager"
            and not any(vars(module).get("attn_logit_softcapping") for module in model.modules())  # SDPA cannot
        ]
        looping = [
            model
            for model in self._hugging_face_models("set_experts_implementation")
            if any(map(has_stacked_experts, model.modules())) and model.config._experts_implementation == "eager"
        ]
        for switch, models in ((FUSED_ATTENTION, eager), (GROUPED_EXPERTS, looping)):
            if lines := "\n".join(switch.statements.format(model=callers.expression(model)) for model in models):
                yield Candidate(switch.id, switch.title, lines, "; ".join(map(callers.path, models)))
        for name, model in callers.models.items():
            if any(vars(layer).get("fused_attn") is False for layer in model.modules()):
                line = pasted.TIMM_LINES.format(model=name)
                yield Candidate(f"fused-attention-{name}", FUSED_ATTENTION.title, line, name)

    def _switches(self, *, costs_precision: bool) -> Iterator[Candidate]:
        """The entries of `SWITCHES` that suit the step's operator calls."""
        trials = defaultdict(list)
        for switch in SWITCHES.values():
            if switch.suits and bool(switch.rounds_to) == costs_precision:
                trials[switch.trial or switch.id].append(switch)
        for id, entries in trials.items():
            every_call = self.survey.matrix_calls
            calls = [call for call in every_call if any(each.applies_to(call.kind, call.facts) for each in entries)]
            switches = [each for each in entries if any(each.applies_to(call.kind, call.facts) for call in calls)]
            if switches and (candidate := self._of_switches(id, switches, calls)):
                yield candidate

    def _of_switches(self, id: str, switches: list[Switch], calls: list[MatrixCall]) -> Candidate | None:
        dtype, is_global = switches[0].rounds_to, "{model}" not in switches[0].statements
        if dtype and not (gpus.multiplies(self.gpu, dtype) and self.survey.notable(calls)):
            return None
        if not is_global:
            calls = [call for call in calls if call.seen.module is not None and not call.seen.is_backward]
        models = [""] if is_global else _holding(calls, self._outermost())
        candidate = Candidate(
            id,
            switches[0].title,
            "\n".join(switch.statements.format(model=name) for switch in switches for name in models),
            _places(calls),
            switches[0].definitions,
            switches[0].marks,
            costs_precision=bool(dtype),
            is_global=is_global,
        )
        return candidate if models else None

    def _padding(self) -> Iterator[Candidate]:
        by_size: dict[int, list[MatrixCall]] = defaultdict(list)
        for call in self._calls("matmul"):
            if type(call.seen.module) is nn.Linear and self._is_on_tensor_cores(call):
                for size in call.seen.place.features:
                    if size % DTYPES[call.facts["dtype"]].per_load:
                        by_size[size].append(call)
        largest_first = sorted(by_size.items(), key=lambda item: -sum(call.facts["bytes"] for call in item[1]))
        for size, calls in [item for item in largest_first if self.survey.notable(item[1])][:_MOST_PADDED_SIZES]:
            layers = dict.fromkeys(call.seen.module for call in calls)
            names = map(self.survey.callers.expression, layers)
            lines = [f'wrap_forward({name}, "{_PADDING_MARK}", with_padding)' for name in names]
            if len(layers) > _MOST_LISTED_LAYERS:
                test = f"type(each_layer) is torch.nn.Linear and {size} in each_layer.weight.shape"
                loop = pasted.EACH_LAYER.format(test=test, mark=_PADDING_MARK, wrapper="with_padding")
                lines = [loop.format(model=name) for name in _holding(calls, self.survey.callers.models)]
            title = f"Pad {size:,} to {size + -size % 8:,} in each call"
            yield Candidate(
                f"pad-{size}",
                title,
                "\n".join(lines),
                _places(calls),
                definitions=(pasted.WRAP_FORWARD, pasted.PADDED),
                marks=(_PADDING_MARK,),
                padded=frozenset(layers),
            )

    def _cudnn_attention(self) -> Iterator[Candidate]:
        others = [
            call
            for call in self._calls("attention")
            if call.seen.call.aten_name
            in ("_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention")
            and call.facts.get("dtype") in ("fp16", "bf16")
        ]
        if others and not self.survey.generates:  # cuDNN would plan anew for each length
            title = "Prefer cuDNN's attention backend"
            candidate = self._wrapping("sdpa-cudnn", title, pasted.CUDNN_FIRST, _places(others))
            yield replace(candidate, definitions=(pasted.SDPA_IMPORT, *candidate.definitions), is_global=True)

    def _autocast(self) -> Iterator[Candidate]:
        wide = self.survey.notable([call for call in self.survey.matrix_calls if call.facts.get("dtype") == "fp32"])
        if not wide or self.survey.saw_autocast or not gpus.has_tensor_cores(self.gpu):
            return
        has_bf16 = gpus.multiplies(self.gpu, "bf16")
        if has_bf16:
            yield self._under_autocast("bf16", _places(wide))
        if not (has_bf16 and self.survey.has_backward):  # fp16 has three more bits, but little range
            in_fp16 = self._under_autocast("fp16", _places(wide))
            yield replace(in_fp16, fallback_for="autocast-bf16" * has_bf16, needs_a_scaler=self.survey.has_backward)

    def _under_autocast(self, dtype: str, where: str) -> Candidate:
        id, title, name = f"autocast-{dtype}", f"Autocast to {dtype}", DTYPES[dtype].torch_name
        if self._wraps_modules():
            definition = pasted.AUTOCAST.format(name=dtype, dtype=name, device=self.device_type)
            candidate = self._wrapping(id, title, f"autocast_to_{dtype}", where)
            candidate = replace(candidate, definitions=(*candidate.definitions, pasted.MAP_TENSORS, definition))
        else:
            candidate = self._wrapping(id, title, f'torch.autocast("{self.device_type}", torch.{name})', where)
        return replace(candidate, costs_precision=True)

    def _cudnn_benchmark(self) -> Iterator[Candidate]:
        if self._calls("conv") and self.device_type == "cuda" and not torch.backends.cudnn.benchmark:
            obstacle = (
                "PyTorch keeps the first algorithm that it chose for each shape, so a trial in this process would not "
                "be fair. If your shapes never change, set it at the start of a new process and compare the times."
            )
            yield Candidate(
                "cudnn-benchmark", "cudnn.benchmark", "torch.backends.cudnn.benchmark = True", obstacle=obstacle
            )

    def _wrapping(self, id: str, title: str, wrapper: str, where: str) -> Candidate:
        """Puts the wrapper around each model that the step calls, or else around the step, as a context."""
        modules = self._outermost()
        if self._wraps_modules():
            mark = "uses_" + id.replace("-", "_")
            lines, definitions = [], [pasted.FUNCTOOLS]
            for name, module in modules.items():
                is_own = "forward" in vars(module)
                lines.append(f'wrap_{"own_" * is_own}forward({name}, "{mark}", {wrapper.format(model=name)})')
                definitions.append(pasted.WRAP_OWN_FORWARD if is_own else pasted.WRAP_FORWARD)
            needed = tuple(dict.fromkeys(definitions))
            return Candidate(id, title, "\n".join(lines), where, needed, (mark,), wraps_the_model=True)
        step = self.step_name
        line = f"{step} = {wrapper}({step})" if step else f"with {wrapper}:\n    ...  # the code that you tuned"
        if self.survey.has_backward:
            obstacle = "It belongs around the forward pass alone, and the step calls no module."
            return Candidate(id, title, line, where, obstacle=obstacle)
        return Candidate(id, title, line, where, context=wrapper)

    def _outermost(self) -> dict[str, nn.Module]:
        """The modules that the step calls and that hold matrix work, by their expressions."""
        callers, working = self.survey.callers, {id(call.seen.module) for call in self.survey.matrix_calls}
        modules = (module for module in callers.outermost.values() if working & set(map(id, module.modules())))
        return {callers.expression(module): module for module in modules}

    def _wraps_modules(self) -> bool:
        outside = self.survey.notable([call for call in self.survey.matrix_calls if call.seen.module is None])
        modules = self._outermost().values()
        return bool(modules) and not any(map(is_scripted, modules)) and (self.survey.has_backward or not outside)

    def _hugging_face_models(self, method: str) -> list[nn.Module]:
        """In each of the step's models, the outermost module that has this method."""
        found = (module_with(model, method) for model in self.survey.callers.models.values())
        return [module for module in found if module is not None]

    def _calls(self, kind: str) -> list[MatrixCall]:
        return [call for call in self.survey.matrix_calls if call.kind == kind and not call.seen.is_backward]

    def _is_on_tensor_cores(self, call: MatrixCall) -> bool:
        dtype = call.facts.get("dtype")
        return dtype in ("fp16", "bf16") or (dtype == "fp32" and call.facts["tf32"])


def _can_be_fused(optimizer: torch.optim.Optimizer, device_type: str) -> bool:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    is_plain = all(weight.is_floating_point() and weight.device.type == device_type for weight in weights)
    # Fused SGD needs a momentum for all weights. Zeros would take memory for frozen ones, and be wrong with dampening.
    with_momentum = [group for group in optimizer.param_groups if group.get("momentum")]
    is_plain &= not any(group.get("dampening") for group in with_momentum)
    is_plain &= all(weight in optimizer.state for group in with_momentum for weight in group["params"])
    return type(optimizer) in _FUSABLE and is_plain and not optimizer.defaults.get("differentiable")


def _holding(calls: list[MatrixCall], models: Mapping[str, nn.Module]) -> list[str]:
    calling = {call.seen.module for call in calls}
    return [name for name, model in models.items() if calling & set(model.modules()) and not is_scripted(model)]


def _places(calls: Sequence[MatrixCall]) -> str:
    return describe_places(call.seen.place for call in calls)
