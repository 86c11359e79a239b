"""Hugging Face's `generate` with one graph replay for each token, and little Python in between.

Its own loop builds a mask for each token, and a graphed `forward` then checks the model and copies the KV cache in and
out. That takes longer than a small model's kernels do. Here the check and the copy are made once for each `generate`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers import GenerationMixin, MaxLengthCriteria, StaticCache, StoppingCriteriaList

from tcwork.tuning.graphs import repeating

_NEEDED = {"attention_mask", "position_ids", "past_key_values", "use_cache"}
_OPTIONAL = {"logits_to_keep", "synced_gpus"}
_PARTS_OF_A_STEP = (
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_optimize_model_for_decode",
)


def graph_each_token(model: Any) -> None:
    """Speeds up greedy decoding and sampling for a graphed model with a static cache. Other calls run as before."""
    if type(model)._sample is GenerationMixin._sample:
        type(model)._sample = _sample  # `generate` looks it up in the class


@functools.wraps(GenerationMixin._sample)
def _sample(model: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    options = dict(kwargs)
    settings = [options.pop(name, None) for name in ("logits_processor", "stopping_criteria", "generation_config")]
    if not args and _is_plain(model, settings[-1], options):
        with repeating(_next_scores, model) as next_scores:
            if next_scores:
                return _decode(model, next_scores, input_ids, *settings, **options)
    return GenerationMixin._sample(model, input_ids, *args, **kwargs)


def _is_plain(model: Any, config: Any, options: dict[str, Any]) -> bool:
    """Whether `_decode` does all that Transformers would, and the caller will never see the cache."""
    if options.keys() - _OPTIONAL != _NEEDED or options.get("synced_gpus") or config.return_dict_in_generate:
        return False
    cache = options["past_key_values"]
    methods = {name: getattr(getattr(model, name, None), "__func__", None) for name in _PARTS_OF_A_STEP}
    return (
        all(method and method is getattr(GenerationMixin, name) for name, method in methods.items())
        and type(cache) is StaticCache
        and {type(layer).__name__ for layer in cache.layers} == {"StaticLayer"}  # a sliding one counts in Python
        and not (hasattr(cache, "_is_user_defined") or cache.offloading)
        and options["use_cache"]
        and options["position_ids"].dim() == 2
    )


def _decode(
    model: Any,
    next_scores: Callable[..., torch.Tensor],
    input_ids: Any,
    process: Any,
    is_finished: Any,
    config: Any,
    /,
    **options: Any,
) -> Any:
    # Transformers reads the prompt, and chooses the first token.
    at_once = StoppingCriteriaList([MaxLengthCriteria(0)])
    input_ids = GenerationMixin._sample(model, input_ids, process, at_once, config, **options)
    cache, mask = options["past_key_values"], options["attention_mask"]
    mask = F.pad(mask, (0, cache.layers[0].max_cache_len - mask.shape[1]), value=1)
    tokens, positions = input_ids[:, -1].clone(), options["position_ids"][:, -1].clone()
    pads_the_finished = any(hasattr(criterion, "eos_token_id") for criterion in is_finished)
    finished = is_finished(input_ids, None)
    with model._optimize_model_for_decode():
        while not finished.all():
            scores = process(input_ids, next_scores(tokens, positions, mask, cache))
            tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if config.do_sample else scores.argmax(-1)
            if pads_the_finished:
                tokens = torch.where(finished, config._pad_token_tensor, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], 1)
            finished = finished | is_finished(input_ids, None)
    return input_ids


def _next_scores(model: Any, tokens: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor, cache: Any) -> Any:
    """Runs the model on one token of each sequence, which moves the positions and the cache on."""
    is_written = torch.arange(mask.shape[1], device=mask.device) <= cache.get_seq_length().to(mask.device)
    given = {"attention_mask": mask * is_written, "position_ids": positions.add_(1)[:, None], "past_key_values": cache}
    inputs = model.prepare_inputs_for_generation(tokens[:, None], use_cache=True, **given)
    return model(**inputs, return_dict=True).logits[:, -1].to(tokens.device, torch.float32)
