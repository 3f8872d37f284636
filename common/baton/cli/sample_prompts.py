"""Short prompts, in words that the miniature knows, for benchmarks and calibrations."""

_OBJECTS = ["cat", "fox", "panda", "frog", "rocket", "house", "robot", "lemon", "ghost", "mushroom", "lion"]
_SETTINGS = ["in a meadow", "in the desert", "by the sea", "at night", "in the snow", "at sunset"]


def prompt_for(number: int) -> str:
    """The lists' lengths have no common factor, so the pairs repeat only after all have come."""
    prompt = f"a {_OBJECTS[number % len(_OBJECTS)]} {_SETTINGS[number % len(_SETTINGS)]}"
    return prompt if number < len(_OBJECTS) * len(_SETTINGS) else f"{prompt} {number}"
