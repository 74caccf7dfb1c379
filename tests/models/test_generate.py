"""Generating one text or several, and drawing tokens."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import popxl_models
from popxl_models import InputError, ModelFiles
from popxl_models._generation import Generation, Sampling
from tests.models.tiny import (
    END,
    POSITIONS,
    edited,
    expected_logits,
    expected_tokens,
    random_text,
    reference,
    save_model,
    torch,
    transformers,
)


@pytest.fixture(scope="module")
def theirs(plain):
    return reference(plain)


@pytest.fixture
def runs(model, monkeypatch):
    """The names of the entry points that `model` runs from now on."""
    names, run = [], model._runner._run
    monkeypatch.setattr(
        model._runner, "_run", lambda name, **x: names.append(name) or run(name, **x)
    )
    return names


def by_prompt(steps):
    return [[token for token in column if token is not None] for column in zip(*steps, strict=True)]


def test_tokens_are_streamed_and_the_cache_is_kept_up_to_its_last_position(model, theirs, runs):
    text = random_text(POSITIONS - 6)
    next(model.generate(text[:280]))
    runs.clear()
    tokens = model.generate(np.array(text))
    first = next(tokens)
    assert runs == ["read 16"]
    assert [first, *tokens] == expected_tokens(theirs, text, 6)


def test_logits_have_a_row_for_each_token_of_a_full_context(model, theirs):
    text = random_text(POSITIONS, seed=1)
    actual = model.logits(torch.tensor(text))
    np.testing.assert_allclose(actual, expected_logits(theirs, text), atol=3e-4, strict=True)
    assert [*model.generate(text[:99], 3)] == expected_tokens(theirs, text[:99], 3)


def test_a_text_ends_with_a_stop_token(model, theirs, monkeypatch):
    whole = expected_tokens(theirs, [1], 9)
    cut = whole[: whole.index(whole[4]) + 1]
    assert [*model.generate([1], 9, stop=[END, whole[4]])] == cut
    monkeypatch.setattr(model, "end_tokens", {whole[4]})
    assert [*model.generate([1], 9)] == cut
    assert [*model.generate([1], 9, stop=())] == whole
    assert [*model.generate([1], 0)] == []


def test_a_batch_gives_what_each_prompt_gives_alone(model, theirs):
    prompts = [random_text(n, seed=n) for n in (1, 140, POSITIONS - 3, 17)]
    expected = [
        expected_tokens(theirs, prompt, min(8, POSITIONS - len(prompt))) for prompt in prompts
    ]
    steps = [*model.generate(prompts, 8)]
    assert by_prompt(steps) == expected and steps[3][2] is None

    stop = expected[1][2]
    cut = [each[: each.index(stop) + 1] if stop in each else each for each in expected]
    assert by_prompt(model.generate(prompts, 8, stop=[stop])) == cut
    assert [*model.generate(prompts[:1], 2)] == [[token] for token in expected[0][:2]]


def test_a_batch_reads_a_shared_start_once_and_then_takes_one_run_a_step(model, runs):
    start = random_text(49, seed=2)
    list(model.generate([[*start, last] for last in range(4)], 3, stop=()))
    assert sorted(runs) == ["copy"] * 4 + ["read 1"] * 4 + ["read 48"] + ["step"] * 3


@pytest.mark.long
def test_generators_and_threads_can_take_turns(model, theirs):
    prompts = [random_text(n, seed=n) for n in (5, 20, 9, 30)]
    expected = [expected_tokens(theirs, prompt, 4) for prompt in prompts]
    batches = prompts[:2], prompts[2:], prompts[:1], prompts
    turns = zip(*(model.generate(batch, 4) for batch in batches), strict=True)
    actual = [by_prompt(steps) for steps in zip(*turns, strict=True)]
    assert actual == [expected[:2], expected[2:], expected[:1], expected]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda prompt: [*model.generate(prompt, 4)], prompts)] == expected


@pytest.mark.long
@pytest.mark.parametrize("placement", ["folded", "spread"])
def test_a_batch_runs_on_replicas_and_through_a_window(tmp_path, monkeypatch, placement):
    monkeypatch.setenv("POPXL_PLACEMENT", placement)
    folder = save_model(tmp_path, "mistral", sliding_window=6, num_hidden_layers=2)
    prompts, theirs = [random_text(n, seed=n) for n in (2, 15)], reference(folder)
    with popxl_models.load(folder, "float32", context=40, replicas=3) as model:
        assert by_prompt(model.generate(prompts, 9)) == [
            expected_tokens(theirs, p, 9) for p in prompts
        ]


@pytest.mark.long
@pytest.mark.parametrize("window", [5, 26])
def test_the_window_of_a_llama_limits_the_answer_but_not_the_prompt(tmp_path, window):
    whole = save_model(tmp_path / "a", num_hidden_layers=2)
    folder = edited(whole, tmp_path, sliding_window=window)
    windowed = reference(folder)

    # The cache holds the start of the second prompt, and all of the third.
    first = list(range(20))
    second = first + expected_tokens(windowed, first, 16) + [7]
    expected = [expected_tokens(windowed, text, 16) for text in (first, second, second)]
    assert expected[1] != expected_tokens(reference(whole), second, 16)
    with popxl_models.load(folder, "float32") as model:
        assert [[*model.generate(text, 16)] for text in (first, second, second)] == expected
        assert by_prompt(model.generate([first, second], 16)) == expected[:2]


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"layer_types": ["full_attention"]}, {}),
        ({"layer_types": ["sliding_attention"]}, {}),
        ({"use_sliding_window": False, "use_cache": False}, {}),
        ({}, {"use_cache": False}),
    ],
)
def test_that_window_is_off_where_transformers_has_it_off(
    plain, theirs, tmp_path, changes, settings
):
    folder, text = edited(plain, tmp_path, sliding_window=4, **changes), random_text(9)
    (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": END}))
    is_off = expected_tokens(reference(folder), text, 9) == expected_tokens(theirs, text, 9)
    assert Generation.read(ModelFiles(folder)).window == (None if is_off else 4)


def test_the_end_token_is_that_of_the_file_that_transformers_reads(plain, tmp_path):
    folder = edited(plain, tmp_path, eos_token_id=[3, 4])

    def assert_same():
        ids = reference(folder).generation_config.eos_token_id
        assert Generation.read(ModelFiles(folder)).end_tokens == set(ids or [])

    (folder / "generation_config.json").write_text('{"bos_token_id": 1}')
    assert_same()
    (folder / "generation_config.json").unlink()
    assert_same()


def test_the_settings_of_the_model_are_the_defaults(plain, theirs, tmp_path):
    settings = {"repetition_penalty": 1.8, "max_new_tokens": 7, "temperature": 5.0}
    folder, text = edited(plain, tmp_path, "generation_config.json", **settings), random_text(48)
    expected = expected_tokens(theirs, text, 7, repetition_penalty=1.8)
    assert expected != expected_tokens(theirs, text, 7)
    with popxl_models.load(folder, "float32") as model:
        assert [*model.generate(text)] == expected
    with pytest.raises(ValueError, match="The model is closed"):
        model.logits(text)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 9.0},
        {"temperature": 2.0, "top_k": 9, "top_p": 0.7, "repetition_penalty": 2.0},
        {"top_k": 0, "top_p": 0.9},
        {"top_k": 0, "top_p": 1e-9},
        {"top_k": 999, "temperature": 3.0, "top_p": 0.9, "min_p": 0.3},
        {"do_sample": False, "temperature": 2.0},
    ],
)
def test_draws_have_the_probabilities_of_transformers(theirs, settings):
    settings, text, draws = {"do_sample": True} | settings, [*range(99)], 2000
    outputs = {"output_scores": True, "return_dict_in_generate": True}
    (scores,) = theirs.generate(
        torch.tensor([text]), max_new_tokens=1, **settings, **outputs
    ).scores[0]
    expected = (
        scores.softmax(0) if settings["do_sample"] else 1.0 * (scores == scores.max())
    ).numpy()

    sampling, random = Generation({}, settings).sampling(), np.random.default_rng(0)
    logits = expected_logits(theirs, text)[-1]
    drawn = [sampling.choose(logits, text, random) for _ in range(draws)]
    errors = np.bincount(drawn, minlength=len(expected)) - draws * expected
    assert (abs(errors) <= 4 * np.sqrt(draws * expected * (1 - expected))).all()


def test_a_seed_repeats_the_draws_and_rows_draw_apart(model):
    def drawn(seed):
        return [*model.generate([1], 9, temperature=2, top_p=0.95, stop=(), seed=seed)]

    assert drawn(1) == drawn(1) != drawn(2)
    rows = by_prompt(model.generate([[1]] * 4, 9, temperature=2, top_p=0.95, stop=(), seed=1))
    assert rows[0] == drawn(1) and len({*map(tuple, rows)}) == 4


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_score_that_is_not_finite_is_reported(bad):
    with pytest.raises(InputError, match="try the dtype bfloat16"):
        Sampling().choose(np.float32([1, bad, 2]), [0], np.random.default_rng(0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 2}, "generation_config.json has num_beams=2.*Remove it"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size=3"),
        ({"forced_eos_token_id": 0}, "forced_eos_token_id=0"),
        ({"suppress_tokens": [0]}, "suppress_tokens="),
        ({"stop_strings": ["."]}, "stop_strings="),
        ({"cache_implementation": "quantized"}, "cache_implementation='quantized'"),
        ({"cache_implementation": "static"}, "cache_implementation='static'.*sliding_window"),
        ({"prefill_chunk_size": 8}, "prefill_chunk_size=8.*sliding_window"),
        ({"do_sample": True, "typical_p": 0.1}, "typical_p=0.1.*temperature of 0"),
        ({"top_k": "many"}, "top_k='many'.*Pass --top-k"),
        ({"do_sample": "false"}, "do_sample='false'"),
        ({"max_new_tokens": "9"}, "max_new_tokens='9'"),
        ({"eos_token_id": [1, "2"]}, "eos_token_id="),
    ],
)
def test_another_way_to_decode_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Generation({"model_type": "llama", "sliding_window": 4}, settings).sampling()


def test_the_defaults_of_transformers_are_not_refused():
    # Older versions wrote all of them into config.json.
    settings = transformers.GenerationConfig._get_default_generation_params()
    assert Generation(settings, None).sampling(temperature=1) == Sampling(1, top_k=50)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "The prompt is empty"),
        ([[1], []], {}, "The prompt is empty"),
        ("Hello", {}, "must be token ids, but has 'Hello'"),
        (["Hello"], {}, "must be token ids, but has 'Hello'"),
        ([1.0], {}, "must be token ids, but has 1.0"),
        ([1, [2]], {}, r"must be token ids, but has \[2\]"),
        ([-1], {}, "token -1 is outside"),
        ([END + 2], {}, "token 258 is outside"),
        ([0] * POSITIONS, {}, "has 300 tokens, but the context holds 300"),
        ([0], {"max_tokens": -1}, "`max_tokens` must"),
        ([0], {"temperature": np.nan}, "`temperature` must"),
        ([0], {"top_p": 0}, "`top_p` must"),
        ([0], {"top_k": 1.5}, "`top_k` must"),
        ([0], {"stop": ["."]}, "`stop` must be token ids"),
        ([0], {"seed": -1}, "`seed` must"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(model, prompt, options, message):
    with pytest.raises(InputError, match=message):
        model.generate(prompt, **options)


@pytest.mark.long
@pytest.mark.parametrize("context", [2, 19])
def test_a_short_context_works(plain, theirs, context):
    prompts = [random_text(context // 2, seed) for seed in range(2)]
    with popxl_models.load(plain, "float32", context=context) as model:
        actual = by_prompt(itertools.islice(model.generate(prompts), 99))
    assert actual == [expected_tokens(theirs, p, context - len(p)) for p in prompts]
