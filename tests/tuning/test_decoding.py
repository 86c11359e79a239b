"""`generate` with a graph for each token gives what it gives without."""

import copy
import threading

import pytest

try:
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    from tcwork.diagnosis.switches import STATIC_CACHE
    from tcwork.tuning import decoding, graphs
    from tcwork.tuning.graph_capture import Graph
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
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        plain = kind.from_config(config).to(device).eval()
        fast = copy.deepcopy(plain)
        monkeypatch.setattr(type(fast), "_sample", type(fast)._sample)  # which the line replaces in the class
        exec(STATIC_CACHE.change(model="model").line, {"model": fast})
        return [(torch.manual_seed(1), adapt(model))[1] for model in (plain, fast)]

    monkeypatch.setattr(decoding, "_SHORTEST_CACHE", 8)  # so that it must grow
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
    assert len(quick_tokens) >= 4


@pytest.mark.parametrize(
    ("name", "settings", "obstacle"),
    [
        ("gpt2", {}, ""),
        ("qwen2", GROUPED, ""),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}, ""),
        ("mistral", GROUPED | {"sliding_window": 8}, ""),
        (
            "t5",
            {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 1, "initializer_factor": 3.0},
            "",
        ),
        ("mistral", GROUPED | {"sliding_window": 4}, "whole prompt"),
        ("llama", GROUPED | {"attn_implementation": "eager"}, "attention"),
        ("gpt_neo", {"attention_types": [[["local"], 1]], "num_layers": 1, "window_size": 4}, "attention"),
        ("phi3", GROUPED, "a way of its own"),
    ],
)
def test_other_architectures_keep_their_tokens(models, quick_tokens, name, settings, obstacle):
    assert_same_answers(*models(name, **settings))
    assert bool(quick_tokens) != bool(obstacle), graphs.outcomes
    assert obstacle in graphs.outcomes[-1]


def test_autocast_and_a_streamer_are_served(models, quick_tokens, device):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.zeros(0))

    plain, fast = models(**GROUPED)
    answer(fast, streamer=(ours := Streamer())), answer(plain, streamer=(theirs := Streamer()))
    torch.testing.assert_close(ours, theirs)
    with torch.autocast(device, torch.float16):
        assert_same_answers(plain, fast)
    assert quick_tokens


def test_a_call_that_needs_more_than_tokens_runs_as_written(models, quick_tokens):
    def calls(model):
        cache, one = transformers.DynamicCache(), torch.tensor([[2, 3, 4, 2, 3]], device=model.device)
        scored = answer(model, return_dict_in_generate=True, output_scores=True)
        found = [answer(model, num_beams=2), answer(model, past_key_values=cache), cache.layers[0].keys]
        found += [scored.scores, scored.past_key_values.layers[0].keys, answer(model, use_cache=False)]
        found.append(model.generate(one, max_new_tokens=9, prompt_lookup_num_tokens=2))
        model.train().gradient_checkpointing_enable()
        return [*found, answer(model)]

    torch.testing.assert_close(*map(calls, models(**GROUPED)), rtol=0, atol=0)
    assert not quick_tokens


def test_the_saved_files_are_the_same(models, tmp_path):
    for name, model in zip("ab", models(**GROUPED), strict=True):
        answer(model)
        model.save_pretrained(tmp_path / name)
    plain, fast = ({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in "ab")
    assert plain == fast


def test_a_processor_may_steer_the_model(models, replays):
    def steered(model):
        def process(ids, scores):
            steering["sign"] = -1 if ids.shape[1] > 20 else 1
            return scores

        steering = {"sign": 1}
        model.model.norm.register_forward_hook(lambda _, __, output: output * steering["sign"])
        return answer(model, 9, 20, logits_processor=[process])

    torch.testing.assert_close(*map(steered, models(**GROUPED)))
    assert replays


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


def test_a_processor_may_keep_its_scores_and_call_generate_itself(models, replays):
    def scores_of(model):
        def process(_, scores):
            kept.append(scores)
            answer(model, 4, 10)  # with a cache of the same size
            return scores

        kept = []
        answer(model), answer(model, logits_processor=[process])
        return kept

    torch.testing.assert_close(*map(scores_of, models(**GROUPED)), rtol=1e-3, atol=1e-3)
    assert replays


def test_a_copy_and_another_thread_get_the_same_tokens(models):
    (plain, fast), found = models(**GROUPED), []
    answer(fast)
    thread = threading.Thread(target=lambda: found.append(answer(fast)))
    thread.start(), thread.join()
    with torch.inference_mode():
        found += [answer(fast), answer(fast)]
    torch.testing.assert_close([*found, answer(copy.deepcopy(fast)), answer(fast)], [answer(plain)] * 5)
