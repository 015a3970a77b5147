"""lm-evaluation-harness and guidellm, as clients."""

import json
import os
import shutil
import subprocess

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

import boostr
import tiny
from boostr.interop.lm_eval import BoostrLM
from serving import serving

FOLDER = tiny.ROOT / "weights/tiny-llama"
LINES = (
    "ROMEO:\nBut soft, what light through yonder",
    "KING RICHARD III:\nNow is the é",
    "KING RICH",
)


def requests(*arguments):
    return [Instance("loglikelihood", {}, tuple(one), 0) for one in arguments]


@pytest.mark.parametrize("ends_at_once", [False, True])
def test_local_completions_gets_the_scores_of_boostrs_own_model_type(ends_at_once):
    model = boostr.load(FOLDER, dtype="float32")
    if ends_at_once:
        model.generation_config["eos_token_id"] = [*range(model.num_embeddings)]
    own = BoostrLM(pretrained=str(FOLDER), dtype="float32", device="cpu")
    with serving(model) as served:
        remote = LocalCompletionsAPI(
            base_url=f"{served.url}/v1/completions",
            model="tiny",
            tokenizer=str(FOLDER),
            tokenizer_backend="huggingface",
            batch_size=4,
            max_retries=1,
        )
        asked = requests(*((line, end) for line in LINES for end in (" window", "ARD", " the")))
        want = [(pytest.approx(p, abs=1e-3), greedy) for p, greedy in own.loglikelihood(asked)]
        assert remote.loglikelihood(asked) == want
        assert {greedy for _, greedy in want} == {False, True}
        asked = requests(*([line] for line in LINES))
        want = pytest.approx(own.loglikelihood_rolling(asked), abs=1e-3)
        assert remote.loglikelihood_rolling(asked) == want
        if not ends_at_once:
            asked = requests(*((line, {"until": ["e "], "max_gen_toks": 9}) for line in LINES))
            assert remote.generate_until(asked) == own.generate_until(asked)


# It pins other versions of some of our packages, so it needs an environment of its own.
@pytest.mark.skipif(not shutil.which("guidellm"), reason="needs the guidellm command")
def test_guidellm_measures_it_without_errors(served, tmp_path):
    served.model.tokenizer.save_pretrained(tmp_path)
    settings = {
        "backend": f"openai_http,target={served.url}",
        "profile": "concurrent,streams=2",
        "constraint": "max_requests,count=6",
        "tokenizer": f"huggingface_auto,model={tmp_path}",
        "data": "synthetic_text,prompt_tokens=32,output_tokens=8",
        "output": f"json,path={tmp_path / 'report.json'}",
    }
    flags = [f"--{name}=kind={value}" for name, value in settings.items()]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run(["guidellm", "run", *flags], check=True, cwd=tmp_path, env=offline, timeout=200)
    [result] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert not result["requests"]["errored"]
    assert [done["output_tokens"] for done in result["requests"]["successful"]] == [8] * 6
