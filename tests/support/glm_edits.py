"""Input pictures for GLM-Image, and what diffusers draws from them."""

from unittest.mock import patch

import numpy as np
from PIL import Image

from tests.support.pipelines import draw


def photo(width, height, seed=0):
    """Patches of colour with grain, so that both the VQ ids and the resampling filter show."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(40, 216, (4, 4, 3), np.uint8)).resize((width, height))
    return Image.fromarray((np.asarray(patches) + random.integers(-40, 40, (height, width, 3))).astype(np.uint8))


def edit(pipeline, images, **case):
    """Returns diffusers' picture and the tokens that it sampled.

    The pipeline joins the vision tower's outputs as [tokens, width], and transformers now gives each picture's as
    [width, h, w]. So the two calls that it makes for the pictures' ids are given the layout that it expects.
    """
    prior, sampled = pipeline.vision_language_encoder, []
    own_features, own_generate = prior.get_image_features, prior.generate

    def features(*by_pipeline, **by_generate):
        output = own_features(*by_pipeline, **by_generate)
        if by_pipeline:
            output.pooler_output = [maps.flatten(1).T for maps in output.pooler_output]
        return output

    def tokens(joined, grids):
        pictures = zip(joined.split(grids.prod(1).tolist()), grids.tolist(), strict=True)
        return prior.model.get_image_tokens([rows.T.reshape(-1, h, w) for rows, (_, h, w) in pictures])

    def generate(**inputs):
        ids = own_generate(**inputs)
        sampled.extend(ids[0, inputs["input_ids"].shape[1] : -1].tolist())  # the last stands for the end of the image
        return ids

    with patch.multiple(prior, get_image_features=features, get_image_tokens=tokens, generate=generate):
        return draw(pipeline, **case, image=images), sampled
