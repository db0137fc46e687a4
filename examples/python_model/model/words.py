"""A helper module. Another model's `words` would not clash with it."""

import re


def words_of(text):
    return re.findall(r"\w+", text.lower())
