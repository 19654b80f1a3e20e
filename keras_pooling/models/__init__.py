"""Functions of whole models. They know no kind of pooling: a layer's own call writes its twin."""
