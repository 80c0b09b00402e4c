"""SmolLM2-135M from the hub, against figures that the transformers library gave in float32."""

import numpy as np
import pytest

import brainformer_pax


def test_smollm2_gives_the_transformers_librarys_logits_and_text(tmp_path):
    try:
        run = brainformer_pax.import_model("HuggingFaceTB/SmolLM2-135M", tmp_path / "run")
    except brainformer_pax.BrainformerError as error:
        if "the hub did not give it" not in str(error):
            raise
        pytest.skip(f"the model cannot be downloaded: {error}")
    model, prompt = brainformer_pax.load(run.path), "The capital of France is"
    assert model.encode(prompt) == [504, 3575, 282, 4649, 314]
    logits = model.logits([model.encode(prompt)])[0, -1]
    np.testing.assert_allclose(logits[[260, 7042, 3807]], [14.0228, 12.9973, 12.7472], atol=1e-3)
    assert model.score(prompt, " Paris") == pytest.approx(-2.3661, abs=1e-3)
    assert model.generate(prompt, 6) == " the capital of the country."
