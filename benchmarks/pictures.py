"""Draws coloured shapes, and writes chats about them for `recipe=smolvlm-lora`.

    python benchmarks/pictures.py FOLDER [--count N]

Each shape has a made-up name, so the base model cannot know the answers.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange")
NAMES = {3: "dax", 4: "wug", 64: "fep"}  # by the number of sides


def draw(path: Path, chance: random.Random) -> str:
    """Returns what the picture shows."""
    colour, sides = chance.choice(COLOURS), chance.choice(list(NAMES))
    picture = Image.new("RGB", (256, 256), "white")
    circle = (chance.randint(90, 166), chance.randint(90, 166), chance.randint(45, 85))
    ImageDraw.Draw(picture).regular_polygon(circle, sides, chance.randint(-15, 15), fill=colour)
    picture.save(path)
    return f"{colour} {NAMES[sides]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=160, help="of training pictures")
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)
    for name, count in (("train", flags.count), ("test", 24)):
        chance = random.Random(name)
        with (flags.folder / f"{name}.jsonl").open("w") as file:
            for image in (f"{name}-{number}.png" for number in range(count)):
                turns = {"user": "What is this?", "assistant": draw(flags.folder / image, chance)}
                messages = [{"role": role, "content": text} for role, text in turns.items()]
                print(json.dumps({"messages": messages, "images": [image]}), file=file)


if __name__ == "__main__":
    main()
