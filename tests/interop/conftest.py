import pytest
import transformers

import boostr
import zoo


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a family's tiny checkpoint, which transformers wrote."""
    folders = {}

    def saved(name, **changes):
        if (key := repr((name, changes))) not in folders:
            folders[key] = tmp_path_factory.mktemp("base")
            zoo.saved(folders[key], name, **changes)
        return folders[key]

    return saved


@pytest.fixture
def pair(saved):
    """Gives the wrapper and transformers' own model, with the same weights."""

    def pair(name, **changes):
        folder = saved(name, **changes)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return boostr.as_transformers(boostr.load(folder)), theirs

    return pair
