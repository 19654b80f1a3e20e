"""Shows the examples of layers and ops as code in the API reference.

Griffe knows the section only as `Examples:`. Under Keras's `Example:`, `>>>` would open a quote.
"""

import griffe


class Examples(griffe.Extension):
    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
