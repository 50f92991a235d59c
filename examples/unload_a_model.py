"""A model is deleted, and its memory is still there. `holders()` and `assert_freed()` say why."""

import functools
import weakref

import numpy as np

from pytest_gpuleak import assert_freed, holders


class Model:
    def __init__(self):
        self.weights = np.ones((4096, 4096), "float32")

    @functools.cache  # noqa: B019  # the mistake: this cache keeps `self`
    def size(self):
        return self.weights.nbytes


before = holders()
model = Model()
model.size()
first_row = np.ones((4096, 1024))[0]  # another: this view keeps its whole array
reference = weakref.ref(model)
del model

print("What has been added:", holders(since=before), sep="\n")
try:
    assert_freed(reference)
except AssertionError as error:
    print(f"\n{error}")
Model.size.cache_clear()
assert_freed(reference)
print("\nAfter cache_clear() the model is gone. The whole account:", holders(), sep="\n")
