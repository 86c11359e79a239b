"""Hugging Face's `generate` with a static KV cache, and one graph replay for each token.

`cache_implementation="static"` is no way to get that safely: it is saved with the model, and it breaks assisted
generation, autocast and a cache of the caller's own. Transformers' loop also outlasts a small model's kernels.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from transformers import Cache, DynamicCache, EncoderDecoderCache, GenerationMixin, MaxLengthCriteria, StaticLayer
from transformers import StoppingCriteriaList as Criteria

from tcwork.tuning import graphs

_INPUTS = {"attention_mask", "position_ids", "encoder_outputs", "past_key_values", "use_cache", "logits_to_keep"}
_INHERITED = (
    *("prepare_inputs_for_generation", "_update_model_kwargs_for_generation"),
    *("_optimize_model_for_decode", "_get_static_cache_init_shape"),
)
_SHORTEST_CACHE = 128
_COPIES = 8  # of the largest cache that must fit: ours, the graph's, those of shorter ones, and room to work


def graph_each_token(model: Any) -> None:
    """Speeds up greedy decoding and sampling. A call that needs anything else runs as written."""
    graphs.allow_graphs(model)
    if type(model)._sample is GenerationMixin._sample:
        type(model)._sample = _sample  # `generate` looks it up in the class


@functools.wraps(GenerationMixin._sample)
def _sample(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Any:
    given = model, input_ids, logits_processor, stopping_criteria, generation_config
    with graphs.borrowed(_next_scores, model) as own:
        if own and (obstacle := _obstacle(model, input_ids, generation_config, inputs)):
            graphs.outcomes.append(obstacle)
        elif own and not synced_gpus:
            return _decode(own, *given, streamer, inputs)
    return GenerationMixin._sample(*given, synced_gpus, streamer, **inputs)


def _obstacle(model: Any, prompt: torch.Tensor, config: Any, inputs: dict[str, Any]) -> str:
    """Why `_decode` might not do all that Transformers would."""
    methods = {name: getattr(getattr(model, name, None), "__func__", None) for name in _INHERITED}
    if not all(method and method is getattr(GenerationMixin, name) for name, method in methods.items()):
        return "this model, or this release of Transformers, prepares each token in a way of its own"
    if not model._can_compile_fullgraph or model.config._attn_implementation != "sdpa":
        return "the model's attention is not known to suit a static cache"
    cache: Any = inputs.get("past_key_values")
    if config.return_dict_in_generate or hasattr(cache, "_is_user_defined"):
        return "the caller gets to see the KV cache"
    if others := inputs.keys() - _INPUTS:
        return f"`generate` is given `{min(others)}`"
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache) is not DynamicCache or cache.offloading or not _keeps_every_token(cache, prompt.shape[1]):
        return "its KV cache is not a plain one that holds the whole prompt"
    if not inputs["use_cache"] or (model.training and model.is_gradient_checkpointing):
        return "it uses no KV cache"
    if prompt.device.type != graphs.DEVICE_TYPE or not (shape := model._get_static_cache_init_shape()):
        return "it does not run on one GPU, with keys and values of one size"
    values = 2 * len(cache.layers) * len(prompt) * _length_of_a_cache(config.max_length) * math.prod(shape)
    if prompt.is_cuda and _COPIES * values * model.dtype.itemsize > torch.cuda.mem_get_info(prompt.device)[0]:
        return "the GPU has too little free memory"
    return ""


def _keeps_every_token(cache: Any, count: int) -> bool:
    kinds = {type(layer).__name__ for layer in cache.layers}
    fits = all(count < getattr(layer, "sliding_window", count + 1) for layer in cache.layers)
    return bool(kinds) and kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"} and fits


def _decode(
    own: graphs.Graphs, model: Any, ids: Any, process: Any, stops: Any, config: Any, streamer: Any, inputs: Any
) -> Any:
    # Transformers reads the prompt, and chooses the first token.
    ids = GenerationMixin._sample(model, ids, process, Criteria([MaxLengthCriteria(0)]), config, **inputs)
    if "position_ids" in inputs:
        inputs["position_ids"] = inputs["position_ids"][..., -1:].clone(memory_format=torch.contiguous_format)
    tokens, finished = ids[:, -1].clone(), stops(ids, None)
    pads_the_finished = any(hasattr(criterion, "eos_token_id") for criterion in stops)
    callbacks = [*process, *stops, *([] if streamer is None else [streamer])]
    may_change_the_model = not all(type(each).__module__.startswith("transformers.") for each in callbacks)

    def goes_on() -> bool:
        if streamer is not None:
            streamer.put(tokens.cpu())
        return not finished.all()

    is_running = goes_on()
    with model._optimize_model_for_decode():
        while is_running:
            length = _length_of_a_cache(ids.shape[1])
            _make_room(inputs, length)
            with own.repeating(model, inputs, checks_each_call=may_change_the_model) as next_scores:
                while is_running and ids.shape[1] <= length:
                    scores = process(ids, next_scores(tokens))
                    tokens = scores.softmax(-1).multinomial(1).squeeze(1) if config.do_sample else scores.argmax(-1)
                    if pads_the_finished:
                        tokens = torch.where(finished, config._pad_token_tensor, tokens)
                    ids = torch.cat([ids, tokens[:, None]], 1)
                    finished = finished | stops(ids, None)
                    is_running = goes_on()
    if streamer is not None:
        streamer.end()
    return ids


def _next_scores(model: Any, tokens: torch.Tensor, inputs: dict[str, Any]) -> Any:
    """Runs the model on one token of each sequence, which moves the positions and the cache on."""
    if "position_ids" in inputs:
        inputs["position_ids"].add_(1)
    outputs = model(**model.prepare_inputs_for_generation(tokens[:, None], **inputs), return_dict=True)
    return outputs.logits[:, -1].to(tokens.device, torch.float32)


def _length_of_a_cache(tokens: int) -> int:
    """A power of two, so that a few graphs serve all prompts, and a short answer pays for no long cache."""
    return max(_SHORTEST_CACHE, 1 << (tokens - 1).bit_length())


def _make_room(inputs: dict[str, Any], length: int) -> None:
    """Moves the keys and values to a static cache of this length."""
    old = inputs["past_key_values"]
    layers = getattr(old, "self_attention_cache", old).layers
    new = Cache(layers=[_Layer(length) for _ in layers])
    for number, layer in enumerate(layers):
        new.update(layer.keys, layer.values, number)
    if "encoder_outputs" in inputs:
        new = EncoderDecoderCache(new, old.cross_attention_cache)
    elif (mask := inputs.get("attention_mask")) is not None:  # the causal mask hides the slots that are still empty
        inputs["attention_mask"] = F.pad(mask, (0, length - mask.shape[1]), value=1)
    inputs["past_key_values"] = new


class _Layer(StaticLayer):
    """It needs no sliding window, since the mask has one."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(keys, values.to(keys.dtype), *args, **kwargs)  # they differ under autocast
