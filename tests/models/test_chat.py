"""Conversations, in Python and with `popxl-chat`, against `transformers`."""

import io
import json
import sys
import time

import pytest

from popxl_models import InputError, Tokenizer, _console, chat
from popxl_models._generation import Generation, Sampling
from tests.models.tiny import END, TEMPLATE, edited, reference, transformers

QUESTIONS = ["Hello, wörld. This question is longer than a chunk.", "And then?"]


def options(source, *others):
    return [f"--model={source}", "--temperature=0", "--tokens=12", "--dtype=float32", *others]


def expected_answers(source, questions, count=12, system=None):
    """Return the tokens and the text of each answer in one conversation with `transformers`."""
    model, tokenizer = reference(source), transformers.AutoTokenizer.from_pretrained(source)
    messages, answers = [{"role": "system", "content": system}] * bool(system), []
    for question in questions:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        text = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        tokens = text[0, inputs.input_ids.shape[1] :].tolist()
        answers.append((tokens, tokenizer.decode(tokens, skip_special_tokens=True)))
        messages.append({"role": "assistant", "content": answers[-1][1]})
    return answers


def answers(arguments, questions):
    with chat.started(chat.parse_arguments(arguments)) as conversation:
        texts = ("".join(conversation.answer(question)) for question in questions)
        return [(conversation.answer_tokens, text) for text in texts]


def test_two_turns_with_a_system_message_equal_those_of_transformers(plain):
    expected = expected_answers(plain, QUESTIONS, system="Be brief.")
    assert answers(options(plain, "--system=Be brief."), QUESTIONS) == expected


def test_chat_yields_the_text_without_its_stop_token(plain, model):
    ((tokens, text),) = expected_answers(plain, ["A"])
    messages = [{"role": "user", "content": "A"}]
    assert "".join(model.chat(messages, max_tokens=12)) == text
    before = model.tokenizer.decode(tokens[: tokens.index(tokens[4])])
    assert "".join(model.chat(messages, stop=[tokens[4]])) == before


@pytest.mark.parametrize("messages", ["Hello", [], ["Hello"], {"role": "user"}, [{"text": "Hi"}]])
def test_what_is_no_conversation_is_refused(model, messages):
    with pytest.raises(InputError, match="must be a list of dicts"):
        model.chat(messages)


def test_the_older_layout_of_the_files_means_the_same(plain, tmp_path):
    folder = edited(plain, tmp_path)
    (folder / "chat_template.jinja").unlink()
    special = {"content": "<|endoftext|>"}
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": special}))
    settings = {"eos_token": special, "chat_template": [{"name": "default", "template": TEMPLATE}]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    messages, theirs = (
        [{"role": "user", "content": "Hi"}],
        transformers.AutoTokenizer.from_pretrained(plain),
    )
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert Tokenizer(folder).encode_chat(messages) == expected


def test_a_character_is_shown_only_once_it_is_whole(plain):
    tokenizer = Tokenizer(plain)
    assert [*tokenizer.stream([*tokenizer.encode("a€b"), END])] == [*"a€b"]
    assert [*tokenizer.stream(tokenizer.encode("a€")[:-1])] == ["a", "\N{REPLACEMENT CHARACTER}"]


def test_each_line_is_a_turn_and_old_turns_make_room(plain, capsys, monkeypatch):
    lines = ["a" * 150, "", "!", "x" * 300, "b" * 150]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    expected = [expected_answers(plain, [line], system="S")[0][1] for line in (lines[0], lines[-1])]
    capsys.readouterr()
    chat.chat(options(plain, "--system=S"))
    out, err = capsys.readouterr()
    assert out == "\n".join(expected) + "\n"
    for message in "No shouting.", "but the context holds 300", "oldest messages are forgotten":
        assert err.count(message) == 1
    assert err.count("cut short") == 2


def test_an_answer_ends_at_any_of_the_end_tokens(plain, tmp_path, capsys):
    ((whole, _),) = expected_answers(plain, ["A"])
    folder = edited(plain, tmp_path, "generation_config.json", eos_token_id=[END, whole[4]])
    chat.chat(options(folder, "--prompt=A"))
    out, err = capsys.readouterr()
    assert out == Tokenizer(plain).decode(whole[: whole.index(whole[4])]) + "\n"
    assert "cut short" not in err


@pytest.mark.long
def test_a_seed_repeats_a_sampled_answer_on_any_number_of_replicas(plain):
    def answer(*others):
        return answers(options(plain, "--temperature=1.5", *others), ["A"])

    assert answer("--seed=1") == answer("--seed=1", "--replicas=3") != answer("--seed=2")


@pytest.mark.parametrize(
    ("settings", "arguments", "expected", "tokens"),
    [
        ({}, [], Sampling(0.5, 0.9), 512),
        ({"temperature": 2, "max_new_tokens": 7}, [], Sampling(2, 0.9), 7),
        ({"do_sample": False, "temperature": 2}, [], Sampling(0, 0.9), 512),
        ({"do_sample": True, "min_p": 0.1}, [], Sampling(1, 1, 50, 0.1), 512),
        (
            {"do_sample": True, "top_p": 0.5, "top_k": -1, "typical_p": 0.1, "max_new_tokens": 7},
            ["--temperature=0", "--top-k=3", "--tokens=9"],
            Sampling(0, 0.5, 3),
            9,
        ),
    ],
)
def test_an_option_overrides_the_model_and_that_our_defaults(settings, arguments, expected, tokens):
    generation = Generation({}, settings)
    chosen = chat.options_for(generation, chat.parse_arguments(arguments))
    assert chosen.pop("max_tokens") == tokens and chosen.pop("seed")
    assert generation.sampling(**chosen) == expected


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("*.jinja", "has no chat template"), ("tokenizer.json", "Cannot read tokenizer.json")],
)
def test_a_missing_file_is_named(plain, tmp_path, monkeypatch, pattern, message):
    next(edited(plain, tmp_path).glob(pattern)).unlink()
    monkeypatch.setattr(sys, "argv", ["popxl-chat", *options(tmp_path / "copy")])
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        chat.main()


@pytest.mark.parametrize(
    "option",
    [
        *("--temperature=-1", "--temperature=nan", "--top-p=1.5", "--top-k=-1", "--min-p=2"),
        *("--repetition-penalty=0", "--seed=-1"),
    ],
)
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        chat.parse_arguments([option])
    assert f"error: {option.split('=')[0]} must" in capsys.readouterr().err


@pytest.mark.parametrize(("is_terminal", "expected"), [(False, "[Working.]\n"), (True, "1/2")])
def test_only_a_slow_stage_is_shown(monkeypatch, is_terminal, expected):
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    monkeypatch.setattr(shown, "isatty", lambda: is_terminal, raising=False)
    monkeypatch.setattr(_console, "QUIET_SECONDS", 60)
    with _console.stage("Hurrying", is_shown=True):
        pass
    monkeypatch.setattr(_console, "QUIET_SECONDS", 0)
    with _console.stage("Hiding", is_shown=False), _console.stage("Working", True, 2) as advance:
        advance()
        deadline = time.monotonic() + 30
        while expected not in shown.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert expected in shown.getvalue() and "H" not in shown.getvalue()
