"""Write two sets of real inputs for a pretrained model: one to give Graphwright, one to hold out.

The photographs are those that come with scikit-image. With `--long`, the texts are not sentences
but paragraphs of Python's manual, each cut to 128 tokens. This needs the exporter's environment.
"""

import argparse
from pydoc_data.topics import topics

import numpy as np
import skimage
import transformers

SENTENCES = """\
The train to the coast leaves at a quarter past nine.
She planted tomatoes along the south wall of the garden.
Interest rates were left unchanged for the third month running.
How do I reset the password of my account?
A cold front will bring rain to the hills by the evening.
The orchestra rehearsed the slow movement twice.
My order arrived late, and one of the plates was broken.
Mitochondria turn nutrients into energy that the cell can use.
He scored in the last minute, and the crowd went wild.
The compiler reports an unused variable on line forty.
Whisk the eggs with the sugar until the mixture is pale.
Voters queued for hours outside the town hall.
Is there a pharmacy near the station that opens on Sundays?
The bridge was closed after inspectors found cracks in two piers.
I loved the first half of the film, but the ending made no sense.
Glaciers carved these valleys some twenty thousand years ago.
""".splitlines()
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "clock", "brick")
MEAN, SPREAD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def crops(name):
    """The whole photograph, and three parts of it."""
    image = skimage.img_as_float(getattr(skimage.data, name)())
    image = image if image.ndim == 3 else skimage.color.gray2rgb(image)
    rows, columns = (size // 4 for size in image.shape[:2])
    for part in (image, image[rows:, columns:], image[:-rows, :-columns], image[rows:-rows, ::-1]):
        yield ((skimage.transform.resize(part, (224, 224)) - MEAN) / SPREAD).transpose(2, 0, 1)


def paragraphs():
    """The 32 longest that are prose, and not tables or code."""
    parts = (part.split() for text in topics.values() for part in text.split("\n\n"))
    prose = sorted({" ".join(words) for words in parts if sum(map(str.isalpha, words)) >= 80})
    return sorted(sorted(prose, key=len)[-32:])


parser = argparse.ArgumentParser()
parser.add_argument("name")
parser.add_argument("paths", nargs="+")
parser.add_argument("--long", action="store_true")
asked = parser.parse_args()
for half, path in enumerate(asked.paths):
    if hasattr(transformers.AutoConfig.from_pretrained(asked.name), "vocab_size"):
        texts = (paragraphs() if asked.long else SENTENCES)[half::2]
        tokenizer = transformers.AutoTokenizer.from_pretrained(asked.name)
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=128)
        np.savez(path, **{key: np.int32(tokens[key]) for key in ("input_ids", "attention_mask")})
    else:
        images = [crop for photograph in PHOTOGRAPHS[half::2] for crop in crops(photograph)]
        np.savez(path, pixel_values=np.float32(images))
