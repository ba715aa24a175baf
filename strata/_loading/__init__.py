"""From a model's name to an open engine: its files, its MTP head and the memory plan."""
