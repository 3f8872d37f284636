"""Short prompts, in words that the miniature knows, for benchmarks and calibrations."""

_OBJECTS = ["cat", "fox", "panda", "frog", "rocket", "house", "robot", "lemon", "ghost", "mushroom", "lion"]
_SETTINGS = ["in a meadow", "in the desert", "by the sea", "at night", "in the snow", "at sunset"]


def prompt_for(number: int) -> str:
    """Returns a different prompt for each number.

    The lists' lengths have no common factor, so a pair repeats only after all have been used.
    """
    prompt = f"a {_OBJECTS[number % len(_OBJECTS)]} {_SETTINGS[number % len(_SETTINGS)]}"
    return prompt if number < len(_OBJECTS) * len(_SETTINGS) else f"{prompt} {number}"
