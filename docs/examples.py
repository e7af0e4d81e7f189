"""Has the reference show each docstring's `Example:` as code, which griffe does only for `Examples:`."""

import griffe


class ExamplesAsCode(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
