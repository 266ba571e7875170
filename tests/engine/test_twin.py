"""The release's widths, vocabulary and tokenizer, with few layers."""

from la_neuron import NeuronDetector
from la_neuron.cli.tools.verify import mean_box_iou
from la_neuron.core.images.picture import Picture
from la_neuron.engine.checkpoint.config import RELEASE, read_config
from la_neuron.engine.profiles import Profile, profile_text
from tests.support.recorded import SAMPLE, SHAPES


def test_the_thin_twin_compiles_and_a_step_fetches_little(needs_xla, thin_twin, eager, cli, tmp_path):
    assert read_config(thin_twin).with_layers(1) == RELEASE.with_layers(1)
    profile = Profile(patches=(256,), context_rows=(128,), cache_length=(256,), answer_tokens=64)
    (tmp_path / "small.toml").write_text(profile_text(profile))
    status, _, said = cli("compile", thin_twin, "--out", tmp_path / "model", "--buckets", tmp_path / "small.toml")
    assert status == 0 and "non-commercial" in said
    image = Picture(SAMPLE).upright.resize((224, 224))
    with NeuronDetector(tmp_path / "model") as twin:
        result = twin.detect(image, SHAPES, temperature=0)
        sampled = twin.detect(image, SHAPES, generation_mode="slow")
    for weights in (tmp_path / "model" / "weights").iterdir():
        weights.unlink()
    assert result.token_ids == NeuronDetector.from_checkpoint(thin_twin).detect(image, SHAPES, temperature=0).token_ids
    assert mean_box_iou([result], [eager.detect(image, SHAPES, temperature=0)]) > 0.9
    for stats in (result.stats, sampled.stats):
        assert stats.full_logit_fetches == 0
        assert stats.bytes_fetched / stats.forward_passes <= 128_000
