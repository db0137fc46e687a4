"""A custom Python model: scores the tone of a text from a list of weighted words."""

import json

from words import words_of


class Model:
    # Each text is scored by itself, so concurrent requests may be joined.
    batchable = True

    def __init__(self, folder):
        self.weights = json.loads((folder / "weights.json").read_text("utf-8"))
        # Optional. Requests are checked against `inputs`, and both are the model's metadata.
        self.inputs = {"text": ("BYTES", [-1])}
        self.outputs = {"score": ("FP64", [-1]), "tone": ("BYTES", [-1])}

    def predict(self, inputs):
        scores = [self.score(text.decode()) for text in inputs["text"]]
        return {"score": scores, "tone": ["sour" if score < 0 else "sweet" for score in scores]}

    def score(self, text):
        return float(sum(self.weights.get(word, 0) for word in words_of(text)))
