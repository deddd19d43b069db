"""An image classifier that is saved, and gains a class after a restart. Needs replaybench[hf].

    python examples/classify_images.py

It draws its own pictures. For yours, pass a list of their paths.
"""

import random
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from replaybench import IncrementalClassifier

CORNERS = {"triangle": 3, "square": 4, "circle": 60}


def drawings(shapes, per_class, seed):
    """Pictures of the shapes in random places, sizes and colours, and their labels."""
    rng, labels, images = random.Random(seed), shapes * per_class, []
    for shape in labels:
        image = Image.new("RGB", (224, 224), "white")
        place = rng.uniform(90, 134), rng.uniform(90, 134), rng.uniform(45, 75)
        colour = tuple(rng.randrange(200) for _ in "rgb")
        ImageDraw.Draw(image).regular_polygon(place, CORNERS[shape], rng.uniform(0, 360), colour)
        images.append(image)
    return images, labels


def launch(encoder, path, per_class):
    IncrementalClassifier(encoder).partial_fit(*drawings(["circle", "square"], per_class, seed=0)).save(path)


def after_a_restart(path, per_class):
    """It has only the file and the new pictures."""
    model = IncrementalClassifier.load(path).partial_fit(*drawings(["triangle"], per_class, seed=1))
    model.save(path)
    return model


def main(encoder, path, per_class=5):
    launch(encoder, path, per_class)
    model = after_a_restart(path, per_class)
    accuracy = model.score(*drawings(list(CORNERS), per_class, seed=2))
    print(f"It knows {', '.join(model.classes_)}, and is right on {accuracy:.0%} of new pictures.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main("facebook/dinov2-small", Path(folder, "shapes"))
