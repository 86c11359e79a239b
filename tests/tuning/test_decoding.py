"""`generate` with a graph for each token gives what it gives without."""

import copy
import threading

import pytest

try:
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    from tcwork.diagnosis import pasted
    from tcwork.tuning.decoding import graph_each_token
    from tcwork.tuning.graph_capture import Graph
    from tcwork.tuning.graphs import graphed
except ImportError:
    pass  # the mark skips these tests, with the reason

pytestmark = [pytest.mark.hugging_face, pytest.mark.usefixtures("seed_and_flags")]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 24}
TOKENS = {"eos_token_id": None, "bos_token_id": 1, "pad_token_id": 0}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1}


@pytest.fixture
def quick_tokens(monkeypatch):
    counted, replay_on = [], Graph.replay_on
    monkeypatch.setattr(Graph, "replay_on", lambda *args: counted.append(None) or replay_on(*args))
    return counted


@pytest.fixture
def models(device, monkeypatch):
    """Makes a model as written, and a copy with the advised lines."""

    def make(name="llama", adapt=lambda model: model, **settings):
        config = transformers.AutoConfig.for_model(name, initializer_range=0.5, **SIZES | TOKENS | settings)
        plain = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
        fast, variables = copy.deepcopy(plain), {"torch": torch, "graph_each_token": graph_each_token}
        for method in ("forward", "_sample"):  # which the lines replace in the class
            monkeypatch.setattr(type(fast), method, getattr(type(fast), method))
        exec(pasted.STATIC_CACHE.format(model="model") + pasted.WRAP_FORWARD, variables | {"model": fast}, variables)
        variables["wrap_forward"](fast, "uses_graphs", lambda forward: graphed(forward, fast))
        return [(torch.manual_seed(1), adapt(model))[1] for model in (plain, fast)]

    return make


def answer(model, length=5, new=9, **options):
    """To prompts of which the first is padded on the left."""
    torch.manual_seed(length)
    prompt = torch.randint(2, 24, (3, length)).to(model.device)
    prompt[0, :2] = 0
    return model.generate(input_ids=prompt, attention_mask=(prompt > 0).long(), max_new_tokens=new, **options)


def assert_same_answers(plain, fast, **options):
    for length in (5, 4, 7):
        torch.testing.assert_close(answer(fast, length, **options), answer(plain, length, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 3.0, "top_p": 0.9, "num_return_sequences": 2},
        {"eos_token_id": [3, 5, 7, 11, 13, 17], "min_new_tokens": 6},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    ],
    ids=["greedy", "sampled", "finished early", "processed"],
)
def test_tokens_are_those_of_the_model_as_written(models, quick_tokens, options):
    assert_same_answers(*models(**GROUPED), **options)
    assert len(quick_tokens) >= 8


@pytest.mark.parametrize(
    ("name", "settings", "is_replayed"),
    [
        ("gpt2", {}, True),
        ("qwen2", GROUPED, True),
        ("llama", GROUPED | {"attn_implementation": "eager"}, True),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}, True),
        ("mistral", GROUPED | {"sliding_window": 4}, False),
        ("phi3", GROUPED, False),
        ("bloom", {}, False),
    ],
)
def test_other_architectures_keep_their_tokens(models, quick_tokens, name, settings, is_replayed):
    assert_same_answers(*models(name, **settings))
    assert bool(quick_tokens) == is_replayed


def test_a_call_that_needs_more_than_tokens_is_left_to_transformers(models, quick_tokens):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.zeros(0))

    plain, fast = models(**GROUPED)
    torch.testing.assert_close(answer(fast, num_beams=2), answer(plain, num_beams=2))
    scored = [answer(model, return_dict_in_generate=True, output_scores=True) for model in (fast, plain)]
    torch.testing.assert_close(scored[0].scores, scored[1].scores, rtol=1e-3, atol=1e-3)
    assert scored[0].past_key_values.get_seq_length() == scored[1].past_key_values.get_seq_length()
    answer(fast, streamer=(ours := Streamer())), answer(plain, streamer=(theirs := Streamer()))
    torch.testing.assert_close(ours, theirs)
    assert not quick_tokens


def test_a_cache_of_the_callers_own_is_filled(models):
    plain, fast = models(**GROUPED)
    for _ in range(2):
        cache = transformers.StaticCache(config=fast.config, max_cache_len=20)
        torch.testing.assert_close(answer(fast, past_key_values=cache, cache_implementation=None), answer(plain))
        assert cache.get_seq_length() == 5 + 8


def test_changes_between_calls_count(models, quick_tokens):
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    plain, fast = models(adapt=lambda model: get_peft_model(model, lora).eval(), **GROUPED)
    with_adapter = answer(plain)
    torch.testing.assert_close([answer(fast), answer(fast)], [with_adapter] * 2)
    assert quick_tokens
    with plain.disable_adapter(), fast.disable_adapter():
        assert not answer(plain).equal(with_adapter)
        assert_same_answers(plain, fast)
    for model in (plain, fast):
        model.lm_head.weight.data.neg_()
    assert_same_answers(plain, fast)


def test_a_hook_that_logs_sees_every_token(models):
    (_, fast), seen = models(**GROUPED), []
    answer(fast)
    fast.register_forward_hook(lambda *_: seen.append(None))
    answer(fast), answer(fast)
    assert len(seen) == 18


def test_a_processor_may_keep_its_scores_and_call_generate_itself(models, quick_tokens):
    def scores_of(model):
        def process(_, scores):
            kept.append(scores)
            answer(model, 4, 10)  # with a cache of the same size
            return scores

        kept = []
        answer(model), answer(model, logits_processor=[process])
        return kept

    torch.testing.assert_close(*map(scores_of, models(**GROUPED)), rtol=1e-3, atol=1e-3)
    assert quick_tokens


def test_a_copy_and_another_thread_get_the_same_tokens(models):
    (plain, fast), found = models(**GROUPED), []
    answer(fast)
    thread = threading.Thread(target=lambda: found.append(answer(fast)))
    thread.start(), thread.join()
    with torch.inference_mode():
        found += [answer(fast), answer(fast)]
    torch.testing.assert_close([*found, answer(copy.deepcopy(fast)), answer(fast)], [answer(plain)] * 5)
