"""The public verbs, each a short recipe over the layers below."""
