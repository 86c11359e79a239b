"""The lines for Hugging Face's models, run on real ones."""

import ctypes

import pytest

try:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM, WhisperConfig, WhisperModel

    from tcwork.diagnosis.switches import CHANNELS_LAST
    from tcwork.tuning.graphs import graphed
    from tests.support.tuning import Clock, assert_alike, ids, tune
except ImportError:
    pass  # the mark skips these tests, with the reason

pytestmark = [pytest.mark.hugging_face, pytest.mark.usefixtures("seed_and_flags")]
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}


def language_model(name="llama", vocab_size=512, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, vocab_size=vocab_size, num_key_value_heads=4, use_cache=False, **SIZES)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **settings).eval()


@pytest.mark.parametrize(
    ("name", "setting", "faster", "id"),
    [
        ("llama", "attn_implementation", "sdpa", "fused-attention"),
        ("mixtral", "experts_implementation", "grouped_mm", "grouped-experts"),
    ],
)
def test_an_implementation_is_switched(name, setting, faster, id):
    clock, llm, tokens = Clock(), language_model(name, **{setting: "eager"}), torch.randint(512, (2, 16))

    def step():
        clock.spend(20 if getattr(llm.config, f"_{setting}") == "eager" else 10)
        with torch.no_grad():
            return llm(tokens).logits

    tuning = tune(step, clock)
    assert (ids(tuning.changes), getattr(llm.config, f"_{setting}")) == ([id], "eager")
    exec(tuning.code, {"llm": llm})
    assert getattr(llm.config, f"_{setting}") == faster


def test_the_vocabulary_is_resized_and_its_new_tokens_are_never_sampled(tmp_path):
    clock, llm, tokens = Clock(), language_model(vocab_size=1001), torch.randint(512, (2, 64))
    (suggestion,) = tune(lambda: (clock.spend(20), llm(tokens, labels=tokens).loss.backward()), clock).suggestions
    assert suggestion.where.startswith("lm_head, modeling_llama.py:")
    exec(suggestion.line, {"llm": llm})
    assert llm(tokens).logits.shape[-1] == 1024
    with torch.no_grad():
        llm.lm_head.weight[1001:] = 100 * torch.randn(23, 256)  # which makes a new token the likeliest
    llm.save_pretrained(tmp_path)
    for model in (llm, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert model.generate(tokens[:, :4], max_new_tokens=8, do_sample=True).max() < 1001
    llm.zero_grad()
    llm(tokens, labels=tokens).loss.backward()  # which raises if a graph from the tuning is still alive


def test_the_lora_rank_is_raised():
    clock, tokens, lora_config = Clock(), torch.randint(512, (32, 128)), LoraConfig(r=7, target_modules=["q_proj"])
    llm = get_peft_model(language_model(), lora_config, autocast_adapter_dtype=False)
    adapted = llm.get_submodule("base_model.model.model.layers.0.self_attn.q_proj")  # bf16 is slow on a CPU
    with torch.no_grad():
        hidden = llm.get_input_embeddings()(tokens)
        (suggestion,) = tune(lambda: (clock.spend(20), adapted(hidden))[1], clock).suggestions
    scale = lora_config.lora_alpha / lora_config.r
    exec(suggestion.line, {"lora_config": lora_config})
    assert lora_config.lora_alpha / lora_config.r == pytest.approx(scale)
    assert get_peft_model(language_model(), lora_config).get_nb_trainable_parameters()[0] == 2 * 8 * 256


def test_the_conv1d_lines_leave_whispers_output():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 48, "max_source_positions": 20}
    encoder, sound = WhisperModel(WhisperConfig(**sizes)).encoder.eval(), torch.randn(2, 80, 40)
    before = encoder(sound).last_hidden_state
    exec(CHANNELS_LAST[1].change(model="encoder").line, {"torch": torch, "encoder": encoder})
    assert encoder.conv1(sound).stride(1) == 1
    torch.testing.assert_close(encoder(sound).last_hidden_state, before, atol=1e-4, rtol=1e-4)


def test_a_kv_cache_is_put_back():
    clock, llm, tokens = Clock(), language_model(), torch.randint(512, (1, 20))
    with torch.no_grad():
        cache = llm(tokens, use_cache=True).past_key_values
        tuning = tune(lambda: (clock.spend(20), llm(tokens[:, :1], past_key_values=cache).logits)[1], clock)
    assert (tuning.problem, cache.get_seq_length()) == (None, 21)


def test_a_graph_holds_the_mask_code_and_follows_new_padding(device, replays):
    def predict(uses_graphs):
        llm, results = language_model().float().to(device), []
        step = torch.no_grad()(lambda tokens, mask: llm(tokens, attention_mask=mask).logits[:, -1])
        run = graphed(step) if uses_graphs else step
        for padding in (0, 0, 0, 0, 0, 0, 3, 5):
            mask = (torch.arange(8, device=device) >= padding).long().repeat(2, 1)
            results.append(run(torch.randint(512, (2, 8)).to(device), mask))
        return results

    assert_alike(predict, replays, at_least=3)


def test_attention_with_a_soft_cap_is_left_as_it_is():
    clock, llm, tokens = Clock(), language_model("gemma2", attn_implementation="eager"), torch.randint(512, (2, 16))
    with torch.no_grad():
        tuning = tune(lambda: (clock.spend(20), llm(tokens).logits)[1], clock)
    assert ids([*tuning.changes, *tuning.rejected, *tuning.suggestions]) == []


def test_generate_gets_a_static_cache_and_a_graph_that_serve_other_prompts(device, monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    def generate(prompt, **options):
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=5, **options)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, eos_token_id=None, pad_token_id=0, **sizes)).to(device).eval()
    clock, prompts = Clock(tick=0.1), [torch.randint(1, 64, (2, length), device=device) for length in (6, 6, 9, 3)]
    model.lm_head.register_forward_hook(lambda *_: clock.spend(10))
    expected = list(map(generate, prompts))
    tuning = tune(lambda: generate(prompts[0]), clock, device=device)
    assert "static-cache" in ids(tuning.changes), str(tuning)
    assert "_sample" not in vars(LlamaForCausalLM)
    searched = tune(lambda: generate(prompts[0], num_beams=2), clock, device=device)
    assert "neither greedy" in next(trial.reason for trial in searched.rejected if trial.id == "static-cache")
    monkeypatch.setattr(LlamaForCausalLM, "_sample", LlamaForCausalLM._sample)  # which the line replaces
    exec(tuning.code, {"torch": torch, "model": model})
    torch.testing.assert_close(list(map(generate, prompts)), expected)


@pytest.mark.parametrize("is_broken", [False, True])
def test_in_16_bits_other_tokens_do_not_pass_for_near_ties_if_the_cache_is_at_fault(device, is_broken):
    def spoil(_, __, options, output):
        if is_broken and options["past_key_values"].is_compileable:
            output.logits = output.logits.roll(1, -1)

    clock, model = Clock(tick=0.1), language_model(vocab_size=64).to(device)
    model.lm_head.register_forward_hook(lambda *_: clock.spend(10))
    model.register_forward_hook(spoil, with_kwargs=True)
    prompt = torch.randint(3, 64, (4, 6), device=device)
    tuning = tune(
        lambda: model.generate(prompt, max_new_tokens=6, do_sample=True, use_cache=True), clock, device=device
    )
    (trial,) = (each for each in (*tuning.changes, *tuning.rejected) if each.id == "static-cache")
    assert (trial in tuning.changes, trial.is_inexact) == (not is_broken, is_broken), trial.reason


def test_generate_is_tuned_although_its_late_tokens_do_not_repeat(device):
    def tip_a_near_tie(ids, scores):
        calls.value += ids.shape[1] == 6
        return scores.roll(calls.value, -1) if ids.shape[1] > 15 else scores

    def step():
        return model.generate(prompt, max_new_tokens=12, use_cache=True, logits_processor=[tip_a_near_tie])

    clock, model, calls = Clock(tick=0.1), language_model(vocab_size=64).to(device), ctypes.c_int()
    model.generation_config.eos_token_id = None
    model.lm_head.register_forward_hook(lambda *_: clock.spend(10))
    prompt = torch.randint(3, 64, (4, 6), device=device)
    tuning = tune(step, clock, device=device)
    assert "static-cache" in ids(tuning.changes), str(tuning)
