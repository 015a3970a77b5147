import pytest
from hypothesis import given
from hypothesis import strategies as st

import boostr
import ggufs
from boostr.checkpoint.quant_tags import choose_file, tag_of
from boostr.checkpoint.source import open_source

TAGS = ["BF16", "F16", "Q4_K", "Q4_K_M", "UD-Q4_K_M", "Q4_K_XL", "UD-Q4_K_XL", "Q4_0", "Q4_0_4_4"]
TAGS += ["IQ2_M", "Q2_0", "TQ2_0"]
SPELLINGS = "m-{0}.gguf", "M.{0}.GGUF", "{0}.gguf", "{0}/m-{0}-00001-of-00002.gguf"


@given(st.dictionaries(st.sampled_from(TAGS), st.sampled_from(SPELLINGS)), st.booleans())
def test_each_tag_finds_its_own_file_whatever_else_is_there(spellings, lower):
    files = {tag: spelling.format(tag) for tag, spelling in spellings.items()}
    names = [*files.values(), *(name.replace("00001-", "00002-") for name in files.values())]
    names += [f"{kind}-{tag}.gguf" for kind in ("mmproj", "._m", "mtp") for tag in TAGS]
    names += ["imatrix.gguf", "m-BF16-imatrix.gguf"]
    for tag in TAGS:
        want = files.get(tag) or files.get(f"UD-{tag}")
        assert choose_file(names, tag.lower() if lower else tag) == want
    assert [*map(tag_of, files.values())] == [*files]


@pytest.mark.parametrize(
    ("names", "tag", "want"),
    [
        ("a-F16.gguf a-Q8_0.gguf a-q4_k_m.gguf", "latest", "a-q4_k_m.gguf"),
        ("a-F16.gguf a-Q8_0.gguf", "latest", "a-Q8_0.gguf"),
        ("README.md mmproj-Q8_0.gguf z-Q6_K.gguf z-F16.gguf", "latest", "z-F16.gguf"),
        ("imatrix.gguf a.safetensors", "latest", None),
        ("a-NEO-Imatrix-Q4_0.gguf", "Q4_0", "a-NEO-Imatrix-Q4_0.gguf"),
        ("a-bf16-q4_k.gguf a-bf16.gguf", "BF16", "a-bf16.gguf"),
        ("a-Q4_0-fast.gguf", "Q4_0", "a-Q4_0-fast.gguf"),
        ("Q8_0/model.gguf F16/model.gguf", "q8_0", "Q8_0/model.gguf"),
        ("a-Q4_0.gguf b-Q4_0.gguf", "b-Q4_0.gguf", "b-Q4_0.gguf"),
        ("a-Q4_0.gguf", "Q4.0", None),
        ("a-Q3_K_M.gguf", "K_M", None),
        ("a-imatrix-Q5_K_M.gguf", "Q5_K_M", "a-imatrix-Q5_K_M.gguf"),
        ("a-Q5_0-imatrix.gguf", "Q5_0", "a-Q5_0-imatrix.gguf"),
        ("a-E2B_q4_1-it.gguf", tag_of("a-E2B_q4_1-it.gguf").upper(), "a-E2B_q4_1-it.gguf"),
    ],
)
def test_the_choice(names, tag, want):
    assert choose_file(names.split(), tag) == want


def test_a_local_folder_takes_a_tag(tmp_path):
    (tmp_path / "big").mkdir()
    path = ggufs.saved(ggufs.model(), tmp_path / "big", "m-F32.gguf")
    assert boostr.load(f"{tmp_path}:f32").metadata.origin.name == str(path)
    with pytest.raises(boostr.CheckpointError, match=r"tag Q8_0.*big/m-F32.gguf"):
        boostr.load(f"{tmp_path}:Q8_0")
    with pytest.raises(boostr.CheckpointError, match=r"no folder '.*absent'"):
        boostr.load(f"{tmp_path}/absent:F32")


def test_a_folder_with_one_model_needs_no_tag_and_a_file_takes_none(tmp_path):
    for name in "m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj.gguf":
        (tmp_path / name).touch()
    assert open_source(tmp_path).gguf == "m-00001-of-00002.gguf"
    (tmp_path / "a_q4_1-it.gguf").touch()
    with pytest.raises(boostr.CheckpointError, match=r":q4_1$"):
        boostr.load(tmp_path)
    with pytest.raises(boostr.CheckpointError, match="drop :Q4_1"):
        boostr.load(f"{tmp_path}/a_q4_1-it.gguf:Q4_1")
    with pytest.raises(boostr.CheckpointError, match="ends in a tag"):
        boostr.save(ggufs.model(), f"{tmp_path}:Q4_1")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("-00002-of-00002.gguf", "00001-of-00002.gguf, is missing"),
        (".gguf.part", "unfinished download"),
        (".gguf.part1of2", "join the pieces"),
        (".gguf", "link to a file that is gone"),
    ],
)
def test_a_partial_download_is_named(tmp_path, ending, cause):
    path = tmp_path / f"m-Q4_0{ending}"
    path.symlink_to("absent") if ending == ".gguf" else path.touch()
    with pytest.raises(boostr.CheckpointError, match=cause):
        boostr.load(f"{tmp_path}:Q4_0")
