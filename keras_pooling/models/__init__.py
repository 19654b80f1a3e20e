"""Functions of whole models. They know no kind of pooling: each layer declares its own twin."""
