import pytest

from la_neuron import ProfileError
from la_neuron.engine.graphs import GraphPlan
from la_neuron.engine.profiles import load_profile, log2_buckets, profile_text, shipped_profiles
from tests.support.recorded import FIXTURES

GOOD = "patches = [256]\ncontext_rows = [32]\ncache_length = [512]\n"


@pytest.mark.parametrize(
    ("ends", "buckets"),
    [
        ((128, 513), [128, 256, 513]),
        ((128, 128), [128]),
        ((512, 4096), [512, 1024, 2048, 4096]),
        ((100, 800), [64, 128, 256, 512, 800]),
    ],
)
def test_log2_buckets(ends, buckets):
    assert log2_buckets(*ends) == buckets


@pytest.mark.parametrize("name", shipped_profiles())
def test_a_shipped_profile_has_a_graph_for_every_pass_that_the_engine_can_ask_for(name):
    profile = load_profile(name)
    plan, slots = GraphPlan(profile), range(profile.slots)
    asked = {plan.vision(patches) for patches in range(4, profile.patches[-1] + 1, 4)}
    for cached in range(0, profile.cache_length[-1], 8):
        asked |= {plan.prefill(rows, cached) for rows in range(8, profile.context_rows[-1] + 1, 8)}
        asked |= {plan.decode({0, slot}, rows, cached) for slot in slots for rows in (1, 12, 32, 64)}
    assert asked == {graph for graph in plan.graphs() if graph.family != "copy"}


@pytest.mark.parametrize("name", shipped_profiles())
def test_a_profile_is_written_as_it_is_read(name, tmp_path):
    (tmp_path / "copy.toml").write_text(profile_text(load_profile(name)), encoding="utf-8")
    assert load_profile(tmp_path / "copy.toml") == load_profile(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows(encoding, tmp_path):
    (tmp_path / "mine.toml").write_bytes(GOOD.replace("\n", "\r\n").encode(encoding))
    assert load_profile(tmp_path / "mine.toml").cache_length == (512,)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GOOD.replace("patches", "pathces"), "did you mean 'patches'"),
        (GOOD.replace("[256]", "{ min = 512, max = 256 }"), "min = 512, max = 256"),
        (GOOD.replace("[256]", "{ min = 256, most = 512 }"), "keys min and max"),
        (GOOD.replace("[256]", "[258]"), "multiples of 4"),
        (GOOD.replace("[256]", "[]"), "at least 1 item"),
        (GOOD.replace("[32]", "[1024]"), "context_rows should be between 12 and 512"),
        (GOOD + "answer_tokens = 500", "no room for a prompt"),
        (GOOD + "slots = 2\nbatch = [4]", "batch should be between 1 and 2"),
        (GOOD + "slots = ", "as TOML"),
    ],
)
def test_a_bad_profile_names_its_fault(text, cause, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ProfileError, match=cause):
        load_profile(tmp_path / "mine.toml")


def test_a_profile_stands_for_the_shapes_that_its_stored_graphs_have():
    """A manifest holds only the profile, so a change to these needs a new artifact format."""
    plan = GraphPlan(load_profile(FIXTURES / "stored" / "profile-2.toml"))
    assert (plan.cache.spare, plan.prefill(128, 0).logit_rows) == (64, 96)
    windows = {(graph.batch, graph.rows) for graph in plan.graphs() if graph.family == "window"}
    assert windows == {(1, 12), (1, 32), (1, 64), (4, 12), (4, 32), (4, 64), (8, 12), (8, 32)}
