import json
import sys
from functools import partial

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

import boostr
import boostr.interop.lm_eval
import tiny
from boostr import cli

LINES = [
    "ROMEO:\nBut soft, what light through yonder window breaks?",
    "JULIET:\nO Romeo, Romeo, wherefore art thou ",
    "KING RICHARD III:\nNow is the winter of our discontent é",
    "A",
]
CHOICES = ["It is the east", "It is the west", "No", "N"]


@pytest.fixture(scope="module", params=["tiny-llama", "tiny-mamba2", "with-bos"])
def folder(request, tmp_path_factory):
    if request.param != "with-bos":
        return tiny.ROOT / "weights" / request.param
    boostr.save(tiny.talker(), folder := tmp_path_factory.mktemp("talker"))
    return folder


def both(folder, more=""):
    arguments = f"pretrained={folder},dtype=float32{more}"
    settings = {"device": "cpu", "batch_size": 1}
    return [
        get_model(name).create_from_arg_string(arguments, settings) for name in ("boostr", "hf")
    ]


def requests(*arguments):
    return [Instance("loglikelihood", {}, tuple(one), 0) for one in arguments]


@pytest.mark.filterwarnings("ignore:contexts that are too long")
@pytest.mark.parametrize("more", ["", ",max_length=24"])
def test_each_kind_of_request_gets_the_hf_types_answer(folder, more):
    ours, theirs = both(folder, more)
    assert ours.max_length == theirs.max_length
    asked = requests(*((line, choice) for line in (*LINES, "") for choice in CHOICES))
    want = [(pytest.approx(p, abs=1e-3), greedy) for p, greedy in theirs.loglikelihood(asked)]
    assert ours.loglikelihood(asked) == want
    asked = requests(*([line] for line in LINES))
    assert ours.loglikelihood_rolling(asked) == pytest.approx(
        theirs.loglikelihood_rolling(asked), abs=1e-3
    )
    settings = (
        {"until": ["e ", "\n\n"], "max_gen_toks": 9},
        {"max_new_tokens": 4, "do_sample": False},
    )
    asked = requests(*zip(LINES, settings * 2, strict=True))
    assert ours.generate_until(asked) == theirs.generate_until(asked)


def test_a_chat_is_rendered_and_encoded_as_the_hf_type_does(tmp_path):
    boostr.save(tiny.talker(), tmp_path)
    turns = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant")]
    ours, theirs = (
        [lm.tok_encode(lm.apply_chat_template(turns[:n], n == 2)) for n in (2, 3)]
        for lm in both(tmp_path)
    )
    assert ours == theirs and ours[0].count(1) == 1


@pytest.mark.parametrize("add", [True, False])
@pytest.mark.parametrize("adds", [True, False])
def test_add_bos_token_overrides_the_tokenizer(tmp_path, add, adds):
    model = tiny.talker()
    model.tokenizer.add_bos_token = adds
    boostr.save(model, tmp_path)
    ours, theirs = (lm.tok_encode("ab") for lm in both(tmp_path, f",add_bos_token={add}"))
    assert ours == theirs and ours.count(1) == add


def test_a_space_that_opens_an_answer_does_not_end_it():
    model = tiny.talker(pieces=["\u2581Par", "is", "\u2581and"])
    answer = iter(range(tiny.FIRST_PIECE, tiny.FIRST_PIECE + 3))

    def force(module, arguments, out):
        out.logits[..., next(answer)] = 99

    model.register_forward_hook(force)
    asked = requests(["a", {"until": [" "], "max_gen_toks": 3}])
    assert get_model("boostr")(model).generate_until(asked) == ["Paris"]


def test_settings_that_boostr_lacks_are_refused():
    lm = get_model("boostr")(boostr.load(tiny.ROOT / "weights/tiny-llama"), max_length=512)
    with pytest.raises(ValueError, match="num_beams"):
        lm.generate_until(requests(["a", {"num_beams": 2, "max_gen_toks": 3}]))
    with pytest.raises(ValueError, match="no room"):
        lm.generate_until(requests(["a", {"max_gen_toks": 256}]))
    with pytest.raises(ValueError, match="load_in_4bit"):
        get_model("boostr")("anything", load_in_4bit=True)
    torch.manual_seed(0)
    sampled = {"do_sample": True, "temperature": 2.0, "max_gen_toks": 20}
    assert len(set(lm.generate_until(requests(*[["a", sampled]] * 3)))) == 3


def test_the_command_gives_the_hf_types_scores_on_a_local_task(tmp_path, monkeypatch, threads):
    rows = [{"line": line, "choices": CHOICES, "gold": n} for n, line in enumerate(LINES)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "verse",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": "Go on with the play, as its author would have.\n",
        "doc_to_text": "line",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    (tmp_path / "verse.yaml").write_text(json.dumps(task))
    monkeypatch.chdir(tmp_path)
    # Indexing the harness's own thousands of tasks takes many seconds.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(
        "lm_eval.models.huggingface.HFLM.get_model_info", lambda self: {}
    )  # asks the hub
    model = f"pretrained={tiny.ROOT / 'weights/tiny-llama'},dtype=float32"
    results = []
    for name, flags in ("ours", []), ("theirs", ["--model", "hf", "--device", "cpu"]):
        common = ["--tasks", "verse.yaml", "--output_path", name, "--log_samples"]
        monkeypatch.setattr(
            sys, "argv", ["boostr", "lm-eval", "--model_args", model, *common, *flags]
        )
        with pytest.raises(SystemExit, match="0"):
            cli.main()
        report = json.loads(next(tmp_path.glob(f"{name}/*/results*")).read_text())
        samples = map(
            json.loads, next(tmp_path.glob(f"{name}/*/samples*")).read_text().splitlines()
        )
        logprobs = [float(pair[0]) for sample in samples for pair in sample["filtered_resps"]]
        results.append((report["config"]["model"], report["results"], logprobs))
    assert len(results[0][2]) == 16
    assert results[0] == ("boostr", results[1][1], pytest.approx(results[1][2], abs=1e-3))


def test_a_tasks_system_message_is_never_left_out():
    no_system = "{{ raise_exception('no system') if messages[0].role == 'system' }}"
    lm = get_model("boostr")(tiny.talker(template=no_system + tiny.TEMPLATE))
    with pytest.raises(ValueError, match="no system"):
        lm.apply_chat_template([{"role": role, "content": "Hi"} for role in ("system", "user")])


@pytest.mark.hub
def test_a_token_may_span_the_context_and_the_continuation(smol):
    context = "The earth is roun"
    assert len(smol.tokenizer.encode(context + "d")) <= len(smol.tokenizer.encode(context))
    [(logprob, _)] = get_model("boostr")(smol).loglikelihood(requests((context, "d")))
    assert [logprob] == pytest.approx(boostr.score(smol, context, ["d"], chat=False))
